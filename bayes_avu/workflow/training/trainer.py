"""The training loop, for every method."""

import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bayes_avu import metrics
from bayes_avu._support.progress import progress_bar
from bayes_avu._support.ranks import rank, sum_across_ranks, world_size
from bayes_avu._support.runtime import autocast, wait_for_all_ranks
from bayes_avu._support.seeding import seeded_globally
from bayes_avu.data.images import Images
from bayes_avu.errors import NonFiniteError
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.pipeline.features import predict_images
from bayes_avu.workflow.run import Run
from bayes_avu.workflow.store import checkpoint
from bayes_avu.workflow.training.batches import TrainingBatches
from bayes_avu.workflow.training.objectives import Objective, new_objective
from bayes_avu.workflow.training.optimizer import learning_rate, new_optimizer

CHECKPOINT_SECONDS = 60.0
# Scores after each epoch only draw the training curves, and should cost little beside it.
_MONITORED_IMAGES, _MONITORED_DRAWS = 1000, 2
# Reading the loss makes an accelerator finish its queue, so there it is read only this often.
_STEPS_BETWEEN_READINGS = 50


def distributed(objective: Objective) -> nn.Module:
    return DistributedDataParallel(objective) if world_size() > 1 else objective


@dataclass
class Trainer:
    """Trains `model` from the folder's checkpoint, if there is one, to the recipe's last epoch.

    With `pause_after`, it stops once the network in training has had that many epochs.
    """

    model: Classifier
    run: Run
    batches: TrainingBatches
    validation: Images
    device: torch.device
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    pause_after: int | None = None

    def __post_init__(self) -> None:
        self.recipe = self.run.recipe
        self.method, self.unread = METHODS[self.recipe.method], list[Tensor]()

    def _adopt(self) -> None:
        """Take this run's checkpoint, or one that has no term and lies within the warm-up."""
        progress, avuc = self.progress, self.recipe.avuc
        warmup = round((avuc.warmup_epochs or 0) * self.batches.steps_per_epoch)
        # A threshold that is learned or refitted depends on the warm-up's batches.
        shared = avuc.threshold is not None and not avuc.refit_epochs and progress.step <= warmup
        allowed = (self.run.term, None) if shared else (self.run.term,)
        if progress.origin != self.run.origin or progress.term not in allowed:
            raise self.run.refuse(self.run.checkpoint_file, "delete it to start again")
        if progress.term != self.run.term and progress.avuc_state is not None:
            progress.avuc_state |= {"threshold": avuc.threshold, "steps": progress.step}

    def train(self) -> list[dict]:
        """Returns a row of metrics for each epoch."""
        self.progress, optimizer_state = checkpoint.Progress(), dict[int, dict[str, Tensor]]()
        if self.run.checkpoint_file.exists():
            self.progress, optimizer_state = checkpoint.read_checkpoint(
                self.run.checkpoint_file, self.model
            )
            self._adopt()
        self.model.to(self.device)
        wait_for_all_ranks()
        members = len(self.model.members) if isinstance(self.model, Ensemble) else 1
        steps = self.recipe.training.epochs * self.batches.steps_per_epoch
        done = self.progress.member * steps + self.progress.step
        with progress_bar(f"Training {self.recipe.method}", members * steps, "step", done) as bar:
            self.bar = bar
            for member in range(self.progress.member, members):
                self._train_member(member, optimizer_state)
                if self.pause_after is not None:
                    break
                self.progress = checkpoint.Progress(member + 1, history=self.progress.history)
                optimizer_state = {}
        return self.progress.history

    def _train_member(self, member: int, optimizer_state: dict[int, dict[str, Tensor]]) -> None:
        per_epoch = self.batches.steps_per_epoch
        self.objective = new_objective(self.model, member, self.recipe, per_epoch)
        if self.recipe.augmentation.augmix:
            self.objective.consistency = self.recipe.augmentation.consistency
        self.optimizer = new_optimizer(self.objective, self.recipe.training)
        if self.progress.avuc_state is not None:
            self.objective.stateful.load_state_dict(self.progress.avuc_state)
            checkpoint.restore_optimizer(self.optimizer, optimizer_state)
        self.loss_of, self.saved_at = distributed(self.objective), time.monotonic()
        try:
            for epoch in range(self.progress.step // per_epoch, self.recipe.training.epochs):
                if self.pause_after is not None and epoch >= self.pause_after:
                    break
                self._train_epoch(epoch)
        except NonFiniteError as error:
            kept = "The last good checkpoint is kept. " * self.run.checkpoint_file.exists()
            cause = str(error).partition("\n")[0]  # Pyro appends a table of every site.
            raise NonFiniteError(
                f"training diverged at step {self.progress.step + 1}: {cause}. {kept}"
                "Try a lower training.learning_rate, with another --out"
            ) from error

    def _train_epoch(self, epoch: int) -> None:
        progress, per_epoch = self.progress, self.batches.steps_per_epoch
        clock = time.monotonic()
        for x, y in self.batches.epoch(progress.member, epoch, progress.step % per_epoch):
            self._step(x.to(self.device, non_blocking=True), y.to(self.device, non_blocking=True))
            progress.seconds += time.monotonic() - clock
            clock = time.monotonic()
            if progress.step % per_epoch and clock - self.saved_at >= self.checkpoint_seconds:
                self._save()
        self._read_terms()
        if rank() == 0:
            progress.history.append(self._epoch_metrics(epoch))
        progress.sums, progress.seconds = [0.0] * 3, 0.0
        self._save()

    def _step(self, x: Tensor, y: Tensor) -> None:
        progress, training = self.progress, self.recipe.training
        rate = learning_rate(training, progress.step, self.batches.steps_per_epoch)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        self.optimizer.zero_grad()
        # Every rank draws the same weights, so the step is that of one process on the whole batch.
        # Without such weights, each takes its own dropout masks.
        own = [rank()] if rank() and not self.method.bayesian else []
        seeding = seeded_globally(
            self.device, self.recipe.seed, progress.member, progress.step, *own
        )
        with seeding, autocast(self.device, training.precision):
            loss = self.loss_of(x, y)
        share = len(x) / (self.batches.batch_size * self.batches.augmentation.views)
        (loss * (share * world_size())).backward()
        self.unread.append(sum_across_ranks(share * self.objective.terms))
        if loss.is_cpu or len(self.unread) >= _STEPS_BETWEEN_READINGS:
            self._read_terms()
        self.optimizer.step()
        progress.step += 1
        self.bar.update()

    def _read_terms(self) -> None:
        unread, self.unread = self.unread, []
        for terms in torch.stack(unread).tolist() if unread else []:
            if not math.isfinite(sum(terms)):
                raise NonFiniteError("the loss is not finite")
            self.progress.sums = [sum(pair) for pair in zip(self.progress.sums, terms, strict=True)]

    def _epoch_metrics(self, epoch: int) -> dict:
        model = self.model
        if isinstance(model, Ensemble):
            model = Ensemble([model.members[self.progress.member]], dropout=model.dropout)
            model.preprocessing = self.model.preprocessing
        images = self.validation.sample(_MONITORED_IMAGES)
        prediction = predict_images(model, [images], self.recipe, num_samples=_MONITORED_DRAWS)
        nll, kl, avuc = (total / self.batches.steps_per_epoch for total in self.progress.sums)
        self.bar.set_postfix(epoch=epoch + 1, val_accuracy=metrics.accuracy(prediction))
        return {
            "member": self.progress.member,
            "epoch": epoch + 1,
            "nll": nll,
            "kl": kl,
            "avuc": avuc,
            "threshold": self.objective.threshold,
            "learning_rate": self.optimizer.param_groups[0]["lr"],
            "val_accuracy": metrics.accuracy(prediction),
            "val_nll": metrics.nll(prediction),
            "val_ece": metrics.ece(prediction),
            "val_uce": metrics.uce(prediction),
            "seconds": round(self.progress.seconds, 2),
        }

    def _save(self) -> None:
        self._read_terms()
        if rank() == 0:
            self.progress.origin, self.progress.term = self.run.origin, self.run.term
            self.progress.avuc_state = self.objective.stateful.state_dict()
            checkpoint.write_checkpoint(
                self.run.checkpoint_file, self.model, self.optimizer, self.progress
            )
            self.run.write_history(self.progress.history)
        self.saved_at = time.monotonic()
