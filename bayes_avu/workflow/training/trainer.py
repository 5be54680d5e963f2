"""The training loop, for every method: its loss, its batches, its optimiser and its checkpoint."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from operator import add
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from bayes_avu import metrics
from bayes_avu._support.runtime import (
    autocast,
    in_workers,
    progress_bar,
    rank,
    sum_across_ranks,
    wait_for_all_ranks,
    world_size,
)
from bayes_avu._support.seeding import seeded_generator, seeded_globally
from bayes_avu._support.tensor_files import Stored, read_tensors, write_tensors
from bayes_avu._support.torch_internals import Watching, batch_norm_layers
from bayes_avu.core.avuc import AvUCTerm, score_batch
from bayes_avu.core.checks import can_read_freely, check_logit_values
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.core.uncertainty import (
    at_least_float32,
    entropy_of,
    log_mean_probabilities,
    log_probabilities,
)
from bayes_avu.data.augmentation import AUGMIX_VIEWS, Augmentation
from bayes_avu.data.images import Images
from bayes_avu.deploy.classifier import BayesianClassifier, Ensemble
from bayes_avu.errors import NonFiniteError
from bayes_avu.models.architecture import head_of
from bayes_avu.models.weights import load_state
from bayes_avu.workflow.config.recipe import Recipe, ResolvedRecipe, ResolvedTraining
from bayes_avu.workflow.pipeline.features import predict_images
from bayes_avu.workflow.pipeline.head import history_row, new_elbo
from bayes_avu.workflow.run import Run


def _joined_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    training: bool,
) -> Tensor:
    axes = [0, *range(2, x.ndim)]
    shape = [-1] + [1] * (x.ndim - 2)
    # Squares are summed about the running mean, so that little cancels in the variance.
    origin = (
        x.new_zeros(x.shape[1], dtype=torch.float32)
        if running_mean is None
        else running_mean.clone()
    )
    offsets = at_least_float32(x) - origin.view(shape)
    count = torch.full_like(origin, x.numel() / len(origin))
    sums = torch.stack([count, offsets.sum(axes), offsets.square().sum(axes)])
    count, first, second = sum_across_ranks(sums)
    mean = first / count
    variance = (second / count - mean.square()).clamp_min(0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(origin + mean, momentum)
            running_var.lerp_(variance * count / (count - 1), momentum)
    gain = (1 if weight is None else weight) * (variance + eps).rsqrt()
    offset = (0 if bias is None else bias) - mean * gain
    return torch.addcmul(offset.view(shape), offsets, gain.view(shape)).to(x.dtype)


def joining_batch_norms(operation: Callable, args: tuple, kwargs: dict) -> Any:
    """BatchNorm takes its statistics across ranks. torch's `SyncBatchNorm` runs on CUDA alone."""
    if operation is torch.nn.functional.batch_norm and kwargs["training"]:
        return _joined_batch_norm(*args, **kwargs)
    return operation(*args, **kwargs)


def disagreement(logits: Tensor) -> Tensor:
    """AugMix's mean Jensen-Shannon divergence, from `[particle, view × example, class]`."""
    by_view = log_probabilities(logits).unflatten(1, (AUGMIX_VIEWS, -1)).transpose(0, 1)
    return entropy_of(log_mean_probabilities(by_view)).mean() - entropy_of(by_view).mean()


class Objective(nn.Module):
    """The loss for each example. One forward pass computes all of it, as DDP requires.

    Attributes:
        trained: The Bayesian classifier, or one member of an ensemble.
        avuc: What holds the threshold and the warm-up's progress.
        terms: `[3]`: the last loss's `nll`, weighted `kl` and weighted `avuc`, for each example.
            The first includes AugMix's consistency loss.
    """

    def __init__(
        self, model: Any, member: int, recipe: ResolvedRecipe, steps_per_epoch: int
    ) -> None:
        super().__init__()
        for layer in batch_norm_layers(model).values():
            layer.train(not recipe.training.freeze_batchnorm)
        self.bayesian = isinstance(model, BayesianClassifier)
        self.trained = model if self.bayesian else model.members[member]
        self.avuc: Any = (
            new_elbo(recipe, steps_per_epoch)
            if self.bayesian
            else AvUCTerm(**recipe.avuc_term(steps_per_epoch))
        )
        self.consistency = recipe.augmentation.augmix * recipe.augmentation.consistency

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        with Watching(joining_batch_norms) if world_size() > 1 else nullcontext():
            loss, logits = self._elbo(x, y) if self.bayesian else self._cross_entropy(x, y)
        if self.consistency:
            extra = self.consistency * disagreement(torch.stack(logits))
            self.terms[0] += extra.detach()
            return loss + extra
        return loss

    def _elbo(self, x: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Also returns each particle's `[example, class]` logits."""
        bnn = self.trained
        logits = []

        def model(x: Tensor, y: Tensor) -> None:
            logits.append(bnn.model(x, y))

        # Pyro's checks for NaN would each wait for an accelerator; the trainer makes its own.
        with nullcontext() if can_read_freely(x) else pyro.validation_enabled(False):
            loss = self.avuc.differentiable_loss(model, bnn.guide, x, y)
        self.terms = self.avuc.term_tensor / bnn.dataset_size
        return loss / bnn.dataset_size, logits

    def _cross_entropy(self, x: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
        logits = self.trained(x)
        if can_read_freely(logits):
            check_logit_values(logits)
        nll = cross_entropy(logits, y)
        avuc = zero = torch.zeros_like(nll)
        if self.avuc.beta:
            scores = score_batch(logits, y, "entropy")
            avuc = self.avuc.weight * self.avuc.loss(scores, across_ranks=True)
            self.avuc.advance(scores, data_share=0)  # Recipes count the warm-up in steps.
        self.terms = torch.stack([nll, zero, avuc]).detach().float()
        return nll + avuc, [logits]


CHECKPOINT_SECONDS = 60.0
# Scores after each epoch only draw the training curves, and should cost little beside it.
_MONITORED_IMAGES = 1000
_MONITORED_DRAWS = 2
_MONITORED_METRICS = ("accuracy", "nll", "ece", "uce")
# Reading the loss makes an accelerator finish its queue, so there it is read only this often.
_STEPS_BETWEEN_READINGS = 50
CHECKPOINT_FORMAT = ("checkpoint", 2)
_RISING_SHARE = 0.3
_STARTING_FACTOR = 1 / 25
_SGD_MOMENTUM = 0.9


class TrainingBatches:
    """This rank's part of each batch.

    Each is a function of the seed and the step, so a run can resume anywhere. An epoch leaves out
    the few images that fill no batch.
    """

    def __init__(
        self, images: Images, recipe: Recipe, preprocessing: Preprocessing, device: torch.device
    ) -> None:
        # A spawned worker belongs to no process group, so it could not ask for these.
        self.device = device
        self.rank = rank()
        self.ranks = world_size()
        self.images = images
        self.seed = recipe.seed
        self.preprocessing = preprocessing
        changes = recipe.augmentation.model_dump(exclude={"consistency"})
        self.augmentation = Augmentation(preprocessing.size, **changes)
        self.batch_size = min(recipe.training.batch_size, len(images))
        self.steps_per_epoch = len(images) // self.batch_size
        if self.batch_size < world_size():
            raise ValueError(f"a batch of {self.batch_size} cannot feed {world_size()} processes")

    def _inputs(self, images: Images, generator: torch.Generator) -> Tensor:
        pixels = images.pixels(**self.preprocessing.decoding)
        return self.preprocessing(self.augmentation(pixels, generator))

    def _make(self, job: tuple) -> tuple[Tensor, Tensor]:
        order, *keys = job
        batch = self.images[order[self.rank :: self.ranks].numpy()]
        generator = seeded_generator(self.seed, *keys, self.rank, "augment")
        labels = torch.tensor(batch.labels).repeat(self.augmentation.views)
        return self._inputs(batch, generator), labels

    def reference(self, size: int) -> Tensor:
        """`[example, channel, side, side]` inputs for BatchNorm's statistics, alike on all ranks.

        They are augmented, since the weights were fitted to the statistics of augmented batches.
        """
        generator = seeded_generator(self.seed, "reference")
        chosen = torch.randperm(len(self.images), generator=generator)[:size]
        inputs = self._inputs(self.images[chosen.numpy()], generator)
        # A large reference is run in parts, and the heavily augmented images come first.
        return inputs[torch.randperm(len(inputs), generator=generator)[:size]]

    def epoch(self, member: int, epoch: int, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """`(x, y)` from the epoch's step `start` on."""
        shuffler = seeded_generator(self.seed, member, epoch, "order")
        orders = torch.randperm(len(self.images), generator=shuffler).split(self.batch_size)
        jobs = [(orders[i], member, epoch, i) for i in range(start, self.steps_per_epoch)]
        return in_workers(self._make, jobs, self.device)


@dataclass
class Progress:
    """The state of training between two steps, beside the weights and the optimiser's.

    Attributes:
        member: The network being trained. Only an ensemble has more than one.
        step: Its steps so far.
        sums: Of the loss's three terms over this epoch's steps.
        seconds: Spent on this epoch's steps.
        avuc_state: The threshold and the warm-up.
        origin: That of the run's record. So too `term`.
    """

    member: int = 0
    step: int = 0
    sums: list[float] = field(default_factory=lambda: [0.0] * 3)
    seconds: float = 0.0
    avuc_state: dict[str, Any] | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    origin: str | None = None
    term: str | None = None


def _new_optimizer(objective: Objective, training: ResolvedTraining) -> torch.optim.Optimizer:
    """Weight decay spares the posterior scales: it would pull them towards softplus(0) = 0.69."""
    trained = objective.trained
    head = list(head_of(trained.net if objective.bayesian else trained).parameters())
    scales = list(trained.raw_scales) if objective.bayesian else []
    not_body = {*head, *scales}
    body = [parameter for parameter in trained.parameters() if parameter not in not_body]
    scale_rate = training.scale_learning_rate or training.learning_rate
    groups: list[dict] = [
        {"params": body, "weight_decay": training.weight_decay, "factor": 1.0},
        {"params": head, "weight_decay": training.weight_decay, "factor": training.head_factor},
        {"params": scales, "factor": scale_rate / training.learning_rate},
    ]
    if training.optimizer == "adam":
        return torch.optim.Adam(groups, foreach=True)
    return torch.optim.SGD(groups, momentum=_SGD_MOMENTUM, foreach=True)


def learning_rate(training: ResolvedTraining, step: int, steps_per_epoch: int) -> float:
    """A function of the step alone, so that a resumed run needs no scheduler state."""
    if training.schedule == "steps":
        passed = bisect_right(training.milestones, step // steps_per_epoch)
        return training.learning_rate * [1.0, *training.factors][passed]
    done = step / (training.epochs * steps_per_epoch)
    if done < _RISING_SHARE:
        rise = (1 - math.cos(math.pi * done / _RISING_SHARE)) / 2
        return training.learning_rate * (_STARTING_FACTOR + (1 - _STARTING_FACTOR) * rise)
    fall = (done - _RISING_SHARE) / (1 - _RISING_SHARE)
    return training.learning_rate * (1 + math.cos(math.pi * fall)) / 2


@dataclass
class Trainer:
    """Trains `model` from the run's checkpoint, if there is one, to the recipe's last epoch."""

    model: Any
    run: Run
    batches: TrainingBatches
    validation: Images
    device: torch.device
    checkpoint_seconds: float

    def train(self) -> list[dict]:
        """Returns a row of metrics for each epoch."""
        run = self.run
        self.progress = Progress(origin=run.origin, term=run.term)
        self.unread: list[Tensor] = []
        moments = self._load() if run.checkpoint_file.exists() else {}
        self.model.to(self.device)
        wait_for_all_ranks()
        members = len(self.model.members) if isinstance(self.model, Ensemble) else 1
        steps = run.recipe.training.epochs * self.batches.steps_per_epoch
        done = self.progress.member * steps + self.progress.step
        with progress_bar(
            f"Training {run.recipe.method}", members * steps, "step", done
        ) as self.bar:
            while self.progress.member < members:
                self._train_member(moments)
                self.progress.member += 1
                self.progress.step = 0
        return self.progress.history

    def _train_member(self, moments: dict[str, Tensor]) -> None:
        recipe = self.run.recipe
        progress = self.progress
        per_epoch = self.batches.steps_per_epoch
        self.objective = Objective(self.model, progress.member, recipe, per_epoch)
        self.optimizer = _new_optimizer(self.objective, recipe.training)
        if progress.step:
            self.objective.avuc.load_state_dict(progress.avuc_state)
            self._restore_optimizer(moments)
        self.loss_of = distributed(self.objective)
        self.saved_at = time.monotonic()
        try:
            for epoch in range(progress.step // per_epoch, recipe.training.epochs):
                self._train_epoch(epoch)
        except NonFiniteError as error:
            kept = "The last good checkpoint is kept. " * self.run.checkpoint_file.exists()
            cause = str(error).partition("\n")[0]  # Pyro appends a table of every site.
            raise NonFiniteError(
                f"training diverged at step {progress.step + 1}: {cause}. {kept}"
                "Try a lower training.learning_rate, with another --out"
            ) from error

    def _train_epoch(self, epoch: int) -> None:
        progress = self.progress
        per_epoch = self.batches.steps_per_epoch
        clock = time.monotonic()
        for batch in self.batches.epoch(progress.member, epoch, progress.step % per_epoch):
            self._step(*(tensor.to(self.device, non_blocking=True) for tensor in batch))
            progress.seconds += time.monotonic() - clock
            clock = time.monotonic()
            if progress.step % per_epoch and clock - self.saved_at >= self.checkpoint_seconds:
                self._save()
        self._read_terms()
        if rank() == 0:
            progress.history.append(self._epoch_metrics(epoch))
        progress.sums = [0.0] * 3
        progress.seconds = 0.0
        self._save()

    def _step(self, x: Tensor, y: Tensor) -> None:
        progress = self.progress
        recipe = self.run.recipe
        rate = learning_rate(recipe.training, progress.step, self.batches.steps_per_epoch)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        self.optimizer.zero_grad()
        # Every rank draws the same weights, so the step is that of one process on the whole batch.
        # Without such weights, each takes its own dropout masks.
        keys = [recipe.seed, progress.member, progress.step]
        if rank() and not self.objective.bayesian:
            keys.append(rank())
        with seeded_globally(self.device, *keys), autocast(self.device, recipe.training.precision):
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
        for terms in torch.stack(self.unread).tolist() if self.unread else []:
            if not math.isfinite(sum(terms)):
                raise NonFiniteError("the loss is not finite")
            self.progress.sums = list(map(add, self.progress.sums, terms))
        self.unread.clear()

    def _epoch_metrics(self, epoch: int) -> dict:
        model = self.model
        progress = self.progress
        if isinstance(model, Ensemble):
            model = Ensemble([self.objective.trained], dropout=model.dropout)
            model.preprocessing = self.model.preprocessing
        images = self.validation.sample(_MONITORED_IMAGES)
        answers = predict_images(model, [images], self.run.recipe, num_samples=_MONITORED_DRAWS)
        scores = {f"val_{name}": getattr(metrics, name)(answers) for name in _MONITORED_METRICS}
        self.bar.set_postfix(epoch=epoch + 1, val_accuracy=scores["val_accuracy"])
        terms = [total / self.batches.steps_per_epoch for total in progress.sums]
        row = history_row(progress.member, epoch, terms, self.objective.avuc, self.optimizer)
        return row | scores | {"seconds": round(progress.seconds, 2)}

    def _save(self) -> None:
        self._read_terms()
        if rank() == 0:
            self.progress.avuc_state = self.objective.avuc.state_dict()
            stored = Stored({}, asdict(self.progress))
            stored.put("model", self.model.state_dict())
            for index, moments in self.optimizer.state_dict()["state"].items():
                stored.put(f"optimizer/{index}", moments)
            if not all(tensor.isfinite().all() for tensor in stored.tensors.values()):
                raise NonFiniteError("the weights or their gradients are not finite")
            write_tensors(self.run.checkpoint_file, CHECKPOINT_FORMAT, *stored)
            self.run.write_history(self.progress.history)
        self.saved_at = time.monotonic()

    def _load(self) -> dict[str, Tensor]:
        """Take the checkpoint's weights and progress. Returns its optimiser's tensors."""
        run = self.run
        stored = read_tensors(run.checkpoint_file, CHECKPOINT_FORMAT)
        self.progress = Progress(**stored.header)
        refusal = run.refuse(run.checkpoint_file, "delete it to start again")
        if (self.progress.origin, self.progress.term) != (run.origin, run.term):
            raise refusal
        try:
            load_state(self.model, stored.under("model"))
        except RuntimeError as error:
            raise refusal from error
        return stored.under("optimizer")

    def _restore_optimizer(self, moments: dict[str, Tensor]) -> None:
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        for key, tensor in moments.items():
            index, name = key.split("/")
            parameter = parameters[int(index)]
            # Files hold plain layouts. In another layout than its parameter, a moment is rounded
            # by other instructions, and the run would differ in the last bit.
            moment = torch.empty_like(parameter).copy_(tensor) if tensor.ndim else tensor
            self.optimizer.state[parameter][name] = moment


def distributed(objective: Objective) -> nn.Module:
    return DistributedDataParallel(objective) if world_size() > 1 else objective
