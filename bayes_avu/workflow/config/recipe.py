"""Every setting of a run, with its default and its limits."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from bayes_avu.core.choices import (
    DEFAULT_BETA,
    DEFAULT_CAUTIOUS,
    DEFAULT_DRAWS,
    DEFAULT_GATE,
    DEFAULT_KL_WEIGHT,
    DEFAULT_MEMORY_MB,
    DEFAULT_MOPED_DELTA,
    DEFAULT_VARIANT,
    DEFAULT_WARMUP_PASSES,
    BatchNormMode,
    DeferralScore,
    Objective,
    Sampling,
    Uncertainty,
    Variant,
    views_from,
)
from bayes_avu.data.names import CORRUPTIONS, DOWNLOAD_FOLDER, LEVELS
from bayes_avu.errors import warn
from bayes_avu.models.backbones import BACKBONES
from bayes_avu.workflow.config.methods import METHODS

Side = Annotated[int, Field(ge=8, le=1024)]
Several = Annotated[int, Field(ge=2)]
Share = Annotated[float, Field(gt=0, lt=1)]
Precision = Literal["fp32", "bf16"]

DEFAULT_MAX_RISK = 0.05


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class DataSettings(Section):
    path: str | None = None
    validation: Share = 0.1
    test: Share = 0.2
    cut_from: Literal["train", "val", "test"] = "train"
    split_seed: int = 0
    train_limit: PositiveInt | None = None
    size: Side | None = None
    channels: Literal[1, 3] | None = None
    value_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    whole_picture: bool = True
    folds: Several = 5
    skip_unreadable: bool = False
    download_folder: str = DOWNLOAD_FOLDER


class ModelSettings(Section):
    name: str = "resnet20"
    pretrained: str | None = None
    frozen: bool = False
    dropout: Share = 0.1
    ensemble_size: Several = 3

    @property
    def has_weights(self) -> bool:
        """Other libraries' models bring their own."""
        return bool(self.pretrained) or self.name not in BACKBONES


class PosteriorSettings(Section):
    prior_scale: PositiveFloat | None = None
    init_scale: PositiveFloat | None = None
    moped_delta: PositiveFloat = DEFAULT_MOPED_DELTA
    kl_weight: NonNegativeFloat = DEFAULT_KL_WEIGHT
    select: list[str] | None = None
    moped_select: list[str] | None = None
    noise: Literal["shared", "local", "flipout"] = "shared"
    particles: PositiveInt = 1


class AvUCSettings(Section):
    beta: NonNegativeFloat = DEFAULT_BETA
    variant: Variant = DEFAULT_VARIANT
    uncertainty: Uncertainty = "entropy"
    threshold: NonNegativeFloat | None = None
    warmup_epochs: NonNegativeFloat | None = None
    ramp_epochs: NonNegativeFloat | None = None
    refit_epochs: NonNegativeFloat = 0


class AugmentationSettings(Section):
    crop: bool = True
    flip: bool = True
    heavy_share: Annotated[float, Field(ge=0, le=1)] = 0
    augmix: bool = False
    consistency: NonNegativeFloat = 3


class TrainingSettings(Section):
    epochs: NonNegativeInt = 30
    batch_size: Several = 128
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat | None = None
    head_factor: PositiveFloat | None = None
    scale_learning_rate: PositiveFloat | None = None
    freeze_batchnorm: bool = False
    weight_decay: NonNegativeFloat = 0
    schedule: Literal["one-cycle", "steps"] = "one-cycle"
    milestones: list[PositiveInt] = []
    factors: list[PositiveFloat] = []
    precision: Precision = "fp32"

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if len(self.milestones) != len(self.factors) or self.milestones != sorted(self.milestones):
            raise ValueError("milestones must rise, and have one of factors each")
        if self.milestones and self.schedule != "steps":
            raise ValueError('milestones need schedule = "steps"')
        return self


class PredictionSettings(Section):
    draws: Several = DEFAULT_DRAWS
    batchnorm: BatchNormMode = "per_draw"
    antithetic: bool = True
    views: bool | None = None
    max_memory_mb: PositiveInt = DEFAULT_MEMORY_MB


class CalibrationSettings(Section):
    objective: Objective = "balanced"
    uncertainty: Uncertainty = "entropy"
    min_entropy: bool = True
    max_risk: Share | None = DEFAULT_MAX_RISK
    max_miss: dict[str, Share] = {}
    review_budget: Share | None = None
    fallback_budget: Share | None = None
    confidence: Share = 0.95
    gate: Annotated[float, Field(ge=0, lt=1)] = DEFAULT_GATE
    cautious: Annotated[float, Field(gt=0, le=1)] = DEFAULT_CAUTIOUS
    sure_passes: bool = False
    per_class: bool | list[str] = False
    candidates: Share | None = None

    @property
    def score(self) -> DeferralScore:
        """What the rule's thresholds apply to."""
        return (
            "min_entropy"
            if self.min_entropy and self.uncertainty == "entropy"
            else self.uncertainty
        )

    @model_validator(mode="after")
    def _check_rule(self) -> Self:
        if self.per_class and self.review_budget:
            raise ValueError("per_class bounds a risk, so it cannot go with review_budget")
        if self.max_miss and self.review_budget:
            raise ValueError("max_miss is a bound, so it cannot go with review_budget")
        if self.max_risk is None and (self.per_class or not (self.max_miss or self.review_budget)):
            raise ValueError("max_risk is needed, for per_class or in want of max_miss")
        return self


class EvaluationSettings(Section):
    limit: PositiveInt | None = None
    shift_limit: PositiveInt = 500
    corruptions: list[Literal[CORRUPTIONS]] = list(CORRUPTIONS)  # type: ignore[valid-type]
    levels: list[Literal[1, 2, 3, 4, 5]] = list(LEVELS)  # type: ignore[arg-type]
    corrupted_data: str | None = None
    shifted: list[str] = []
    ood: list[str] = []
    precision: Precision = "fp32"


class Recipe(Section):
    """`docs/recipes.md` explains each key."""

    format_version: Literal[4] = 4
    method: Literal[tuple(METHODS)] = "svi-adaptive"  # type: ignore[valid-type]
    seed: int = 0
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    posterior: PosteriorSettings = PosteriorSettings()
    avuc: AvUCSettings = AvUCSettings()
    augmentation: AugmentationSettings = AugmentationSettings()
    training: TrainingSettings = TrainingSettings()
    prediction: PredictionSettings = PredictionSettings()
    calibration: CalibrationSettings = CalibrationSettings()
    evaluation: EvaluationSettings = EvaluationSettings()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        method = METHODS[self.method]
        several_particles = method.bayesian and self.posterior.particles > 1
        if method.avuc and self.avuc.uncertainty == "mutual_information" and not several_particles:
            raise ValueError("avuc.uncertainty needs svi-avuc and posterior.particles ≥ 2")
        one_draw = method.network == "plain"
        if one_draw and self.calibration.uncertainty == "mutual_information":
            raise ValueError(f"{self.method} makes one draw, so it has no mutual information")
        usable = self.model.has_weights and self.prediction.batchnorm == "shared"
        if self.training.freeze_batchnorm and not usable:
            raise ValueError(
                "training.freeze_batchnorm needs model.pretrained and "
                'prediction.batchnorm = "shared"'
            )
        if self.model.frozen and not method.bayesian:
            names = ", ".join(name for name in METHODS if METHODS[name].bayesian)
            raise ValueError(f"model.frozen trains a Bayesian head, so use one of {names}")
        if self.model.frozen and (self.prediction.batchnorm != "shared" or self.posterior.select):
            raise ValueError(
                'model.frozen needs prediction.batchnorm = "shared", and no posterior.select'
            )
        return self

    def sampling(self) -> Sampling:
        """Views are on unless the backbone is frozen, where each would cost another pass."""
        prediction = self.prediction
        augmentation = self.augmentation
        viewed = not self.model.frozen if prediction.views is None else prediction.views
        views = views_from(flip=augmentation.flip, crop=augmentation.crop) if viewed else ()
        others = prediction.model_dump(exclude={"draws", "views"})
        return Sampling(num_samples=prediction.draws, views=views, **others)

    def avuc_term(self, steps_per_epoch: int) -> dict[str, Any]:
        """The arguments of `AvUCElbo` for the term, whose weight is 0 if the method has none."""
        avuc = self.avuc
        epochs = self.training.epochs
        applies = METHODS[self.method].avuc
        warmup = avuc.warmup_epochs
        if warmup is None:
            warmup = min(DEFAULT_WARMUP_PASSES, epochs / 3) if avuc.threshold is None else 0
        if applies and 0 < epochs <= warmup:
            warn(
                f"the AvUC term never applies: avuc.warmup_epochs is {warmup:g}, and "
                f"training.epochs only {epochs}"
            )
        return {
            "beta": avuc.beta if applies else 0.0,
            "threshold": avuc.threshold if applies else None,
            "variant": avuc.variant,
            "warmup_steps": round(warmup * steps_per_epoch),
            "ramp_steps": avuc.ramp_epochs and round(avuc.ramp_epochs * steps_per_epoch),
            "refit_steps": round(avuc.refit_epochs * steps_per_epoch),
        }

    def settings(self, exclude_unset: bool = False) -> dict[str, Any]:
        """Every value, or only those that were given, under its dotted key."""
        flat: dict[str, Any] = {}
        for name, content in self.model_dump(exclude_unset=exclude_unset).items():
            if isinstance(content, dict):
                flat |= {f"{name}.{key}": value for key, value in content.items()}
            else:
                flat[name] = content
        return flat


class ResolvedData(DataSettings):
    path: str
    size: Side
    channels: Literal[1, 3]


class ResolvedTraining(TrainingSettings):
    learning_rate: PositiveFloat
    head_factor: PositiveFloat


class ResolvedRecipe(Recipe):
    """A recipe as a run stores it: what depends on the data and the model is filled in."""

    data: ResolvedData
    training: ResolvedTraining
