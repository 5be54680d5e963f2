"""The runs of the CIFAR-10 study. A variant is its track's recipe with some keys changed."""

from typing import Any

from bayes_avu import runs

_TRAINING = ("augmentation.", "training.", "data.train_limit")
_AUGMIX = {k: v for k, v in runs.settings("cifar10-augmix").items() if k.startswith(_TRAINING)}

MAIN_RUNS = ("svi-avuc", "svi", "vanilla", "vanilla-avuc", "dropout", "ensemble")

VARIANTS: dict[str, dict[str, Any]] = {
    "augmix": _AUGMIX | {"method": "vanilla"},
    # As many passes through the network as `augmix`, whose batches hold three views.
    "no-augmix": _AUGMIX
    | {"method": "vanilla", "augmentation.augmix": False, "training.epochs": 3},
    "svi-avuc-balanced": {"method": "svi-avuc", "avuc.variant": "balanced", "avuc.beta": 1.0},
    "vanilla-light-augmentation": {"method": "vanilla", "augmentation.heavy_share": 0.0},
    "svi-avuc-shared-batchnorm": {"prediction.batchnorm": "shared"},
    "svi-avuc-paper-settings": {
        "method": "svi-avuc",
        "avuc.variant": "paper",
        "avuc.beta": 3.0,
        "avuc.threshold": 1.0,
        "avuc.warmup_epochs": 0,
        "avuc.refit_epochs": 6,
        "posterior.kl_weight": 0.0,
        "posterior.init_scale": 0.126928,
        "posterior.moped_delta": 0.5,
        "training.batch_size": 107,
        "training.learning_rate": 0.001189,
        "training.scale_learning_rate": 0.001189,
        "training.head_factor": 1,
        "training.schedule": "steps",
        "prediction.batchnorm": "shared",
    },
}

# The runs that docs/study.md reports.
REPORTED = {
    "pretrained": ("vanilla", "svi", "svi-avuc", "vanilla-avuc", "augmix", "no-augmix"),
    "overfit": ("svi", "svi-avuc", "svi-avuc-balanced"),
}
# The rows that are also scored with `--adapt`.
ADAPTED = ("augmix+adaptive",)
