"""The Bayesian head that learns from the person, picks what to ask, and says when to stop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn

from bayes_avu._support.seeding import derive_seed, seeded_generator
from bayes_avu.core.uncertainty import mutual_information
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.models.layers import StandardisedLinear
from bayes_avu.posthoc.spot_checks import UNANSWERED, design_checks
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.pipeline.head import fit_head
from bayes_avu.workflow.review.settings import CONFIDENCE, Settings

# Teaching looks at a random part of a larger folder, so that a round takes under a second or two.
POOL = 20_000
_FOR_AXES, _AXES_FOR_CENTRES = 4_000, 64
_CENTRES_PER_CLASS, _FEWEST_CENTRES, _MOST_CENTRES = 3, 20, 300
_FEWEST_IN_ROUND, _ROUND_SHARE = 5, 1 / 15
_COLD_STEPS, _WARM_STEPS = 150, 40
_DRAWS, _CHUNK = 32, 2048
_TEMPERATURES = torch.logspace(-1, 1, 81)
_LOG_TEMPERATURE_SCALE = 0.5
# Teaching ends when the checks would leave the person this many pictures for each one taught.
_LEFTOVER_PER_TAUGHT = 0.3
_PICKS = 200


def round_size(answered: int) -> int:
    """After so many more answers, the head learns again."""
    return max(_FEWEST_IN_ROUND, round(answered * _ROUND_SHARE))


def blank_head(width: int, classes: int) -> StandardisedLinear:
    """All zeros. It takes nothing from the global generator, which other threads may be using."""
    with torch.device("meta"):
        head = StandardisedLinear(width, classes)
    for tensor in head.to_empty(device="cpu").state_dict().values():
        tensor.zero_()
    return head


@dataclass(frozen=True)
class Advice:
    """The result of a round.

    Attributes:
        picks: Pictures to ask for, best first, each with the head's label or `None`.
        enough: More teaching would cost more than it saves.
        total: About how many answers the job will have taken in the end.
    """

    picks: dict[int, int | None]
    enough: bool = False
    total: int | None = None


class Teacher:
    """Learns from `features`, `[picture, feature]`, of which only some rows need be filled yet.

    Args:
        earlier: The logits that a run's head gives to features. The prior is centred on it.
    """

    def __init__(
        self, features: Tensor, recipe: ResolvedRecipe, earlier: Callable[[Tensor], Tensor] | None
    ) -> None:
        self._features, self._recipe, self._earlier = features, recipe, earlier
        self._pool, self._outputs = np.empty(0, int), 0
        self._learned: set[int] = set()
        # Each answered picture's logits from before the head learned from it.
        self._held_out: list[tuple[np.ndarray, Tensor]] = []

    @torch.no_grad()
    def _begin(self, pool: np.ndarray, outputs: int) -> None:
        """New axes, and a head at its prior."""
        width, posterior = self._features.shape[1], self._recipe.posterior
        self._axes = axes = blank_head(width, outputs)
        axes.fit(self._features[pool[:_FOR_AXES]])
        self._pool, self._outputs, self._steps = pool, outputs, _COLD_STEPS
        self._inputs = self._standardised(pool)
        self._centres: list[int] | None = None
        layer = nn.utils.skip_init(nn.Linear, width, outputs)
        layer.weight.zero_(), layer.bias.zero_()
        if self._earlier is not None:
            # The head is linear, so its logits at the centre and one step along each axis fix it.
            steps = torch.linalg.inv(axes.projection.double()).float()
            logits = self._earlier(torch.cat([axes.centre[None], axes.centre + steps]))
            logits = logits - logits.mean(1, keepdim=True)
            layer.bias[: logits.shape[1]] = logits[0]
            layer.weight[: logits.shape[1]] = (logits[1:] - logits[0]).T
        scales = posterior.model_dump(include={"prior_scale", "init_scale", "kl_weight"})
        self._head = BayesianClassifier(layer, dataset_size=1, **scales)
        for index, mean in enumerate(self._head.means().values()):
            setattr(self._head.prior_means, str(index), mean.clone())

    def _standardised(self, pictures: np.ndarray) -> Tensor:
        return self._axes.standardise(self._features[pictures])

    @torch.no_grad()
    def _logits(self, inputs: Tensor) -> Tensor:
        """`[example, class]`, shrunk by the posterior's variance (the probit approximation)."""
        return self._head.net(inputs) / (1 + torch.pi / 8 * self._variance(inputs)).sqrt()

    def _variance(self, inputs: Tensor) -> Tensor:
        scales = self._head.scales()
        variances = nn.functional.linear(
            inputs.square(), scales["weight"] ** 2, scales["bias"] ** 2
        )
        return variances.mean(1, keepdim=True)

    @torch.no_grad()
    def _information(self, inputs: Tensor, seed: int) -> Tensor:
        """`[example]`: the mutual information of the label and the weights."""
        means, scales = self._head.means(), self._head.scales()
        generator, draws = seeded_generator(seed, "information"), []
        for _ in range(_DRAWS):
            draws.append(
                {n: torch.normal(m, scales[n], generator=generator) for n, m in means.items()}
            )
        chunks = inputs.split(_CHUNK)
        logits = (torch.stack([nn.functional.linear(x, **draw) for draw in draws]) for x in chunks)
        return torch.cat(list(map(mutual_information, logits)))

    def _learn(self, taught: Sequence[int], answers: np.ndarray, seed: int) -> None:
        """From where the head was. Many new answers, as after a restart, are taken in turns."""
        self._learned &= set(taught)
        new = [picture for picture in taught if picture not in self._learned]
        while True:
            size = max(_FEWEST_CENTRES, len(self._learned) // 3)
            turn, new = np.array(new[:size], int), new[size:]
            if len(turn) and (self._earlier is not None or self._steps == _WARM_STEPS):
                self._held_out.append((turn, self._logits(self._standardised(turn))))
            self._learned.update(turn.tolist())
            pictures = np.array(sorted(self._learned))
            settings = {
                "seed": derive_seed(seed, len(pictures)),
                "training.epochs": self._steps,
                "avuc.warmup_epochs": None,
            }
            inputs, labels = self._standardised(pictures)[None], torch.from_numpy(answers[pictures])
            fit_head(self._head, inputs, labels, changed(self._recipe, settings))
            self._steps = _WARM_STEPS
            if not new:
                return

    def _temperature(self, answers: np.ndarray) -> float:
        """The most probable one, going by the later half of the held-out logits."""
        cost, seen = _TEMPERATURES.log().square() / (2 * _LOG_TEMPERATURE_SCALE**2), 0
        for pictures, logits in reversed(self._held_out):
            labels = torch.from_numpy(answers[pictures])
            known = (labels >= 0) & (labels < logits.shape[1])
            log_probs = (logits[known] / _TEMPERATURES[:, None, None]).log_softmax(-1)
            cost = cost - log_probs[:, torch.arange(known.sum()), labels[known]].sum(1)
            if (seen := seen + len(pictures)) > len(self._learned) / 2:
                break
        return _TEMPERATURES[cost.argmin()].item()

    def _typical(self, classes: int, seed: int) -> list[int]:
        """The pictures nearest to k-means centres: a first few that cover the folder."""
        if self._centres is None:
            leading = self._inputs[:_FOR_AXES, :_AXES_FOR_CENTRES].numpy()
            points, places = np.unique(leading, axis=0, return_index=True)
            count = min(self._first_answers(classes), len(points))
            means = KMeans(count, n_init=1, max_iter=30, random_state=derive_seed(seed) % 2**32)
            nearest = means.fit_transform(points).argmin(0)
            self._centres = self._pool[places[nearest]].tolist()
        return self._centres

    def _first_answers(self, classes: int) -> int:
        wanted = _CENTRES_PER_CLASS * classes if self._earlier is None else 0
        return min(max(wanted, _FEWEST_CENTRES), _MOST_CENTRES)

    def labels(
        self, pictures: np.ndarray, answers: np.ndarray, classes: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The head's `[picture]` labels, and their calibrated probabilities."""
        chunks = np.array_split(pictures, 1 + len(pictures) // _CHUNK)
        temperature = self._temperature(answers)
        parts = [
            self._probabilities(self._standardised(c), temperature, classes).max(1) for c in chunks
        ]
        confidence, labels = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
        return labels, confidence.astype(float)

    def _probabilities(self, inputs: Tensor, temperature: float, classes: int) -> Tensor:
        return (self._logits(inputs) / temperature).softmax(1)[:, :classes]

    def advise(
        self,
        prepared: np.ndarray,
        taught: Sequence[int],
        answers: np.ndarray,
        settings: Settings,
        size: int,
    ) -> Advice:
        """Learn, and look ahead.

        Args:
            prepared: The pictures that have features, in the random order in which they got them.
            taught: Those of them that the person has given a class, oldest first.
            answers: `[picture]`, as in `CheckPlan`.
            size: The number of pictures that the claim will cover.
        """
        classes, pool = len(settings.classes), prepared[:POOL]
        if len(pool) != len(self._pool) or max(2, classes) != self._outputs:
            self._begin(pool, max(2, classes))
        pool, answered = self._pool, int((answers != UNANSWERED).sum())
        is_open = answers[pool] == UNANSWERED
        lacking = self._first_answers(classes) - answered
        first = []
        if lacking > 0:
            first = [p for p in self._typical(classes, settings.seed) if answers[p] == UNANSWERED][
                :lacking
            ]
        if not is_open.any() or (self._earlier is None and (first or not taught)):
            return Advice(dict.fromkeys(first + pool[is_open][:_PICKS].tolist()))

        if taught:
            self._learn(taught, answers, settings.seed)
        probabilities = self._probabilities(self._inputs, self._temperature(answers), classes)
        confidence, labels = (column.numpy() for column in probabilities.max(1))
        if settings.choose_by == "margin":
            best = nn.functional.pad(probabilities, (0, 1)).topk(2).values
            doubt = best[:, 1] - best[:, 0]
        else:
            doubt = self._information(self._inputs, settings.seed)
        order = np.argsort(-doubt.numpy(), kind="stable")
        order = np.concatenate(
            [np.flatnonzero(np.isin(pool, first)), order[is_open[order]][:_PICKS]]
        )
        picks = dict(zip(pool[order].tolist(), labels[order].tolist(), strict=True))

        # The pool's open pictures stand in for the whole folder's.
        rest = np.resize(np.flatnonzero(is_open), max(size - answered, 1))
        given = answers[answers != UNANSWERED]
        design = design_checks(
            np.append(labels[rest], given),
            np.append(confidence[rest], np.ones(answered)),
            np.append(answers[pool[rest]], given),
            settings.max_error,
            dict(settings.per_class),
            CONFIDENCE,
        )
        enough = lacking <= 0 and design.leftover <= _LEFTOVER_PER_TAUGHT * answered
        return Advice(picks, enough, round(answered + design.checks + design.leftover))
