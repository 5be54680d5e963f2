"""Helpers that several test files share."""

import json
from pathlib import Path

import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

from bayes_avu import BayesianClassifier, Prediction
from bayes_avu.cli import main

CPU = torch.device("cpu")
FIXTURES = Path(__file__).parent / "fixtures"
ROOT = Path(__file__).parents[1]
TINY = {
    "model.name": "resnet8",
    "model.ensemble_size": 2,
    "data.validation": 0.3,
    "training.epochs": 3,
    "training.batch_size": 50,
    "prediction.draws": 3,
    "calibration.review_budget": 0.2,
    "evaluation.corruptions": ["gaussian_noise", "fog"],
    "evaluation.levels": [1, 5],
}
FROZEN = {
    "model.name": "resnet8",
    "data.size": 8,
    "data.folds": 3,
    "training.epochs": 70,
    "training.learning_rate": 0.25,
    "prediction.draws": 8,
}
TINY_FLAGS = [f"--set={key}={json.dumps(value)}" for key, value in TINY.items()]


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def write_folder(root, pictures):
    for name, picture in pictures.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(root / name, "PNG")
    return root


def calibrated(count, classes=10, spread=3.0, seed=0):
    """Labels sampled from the logits' own probabilities."""
    generator = torch.Generator().manual_seed(seed)
    logits = spread * torch.randn(count, classes, generator=generator)
    return Prediction(logits, logits.softmax(-1).multinomial(1, generator=generator)[:, 0])


def convnet(classes=3):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.Flatten(),
        nn.Linear(16, classes),
    )


def images(count=12):
    return torch.randn(count, 2, 6, 6)


def bayesian_convnet(**options):
    bnn = BayesianClassifier(convnet(), **{"dataset_size": 100, "init_scale": 0.1} | options)
    bnn.set_reference(images(32))
    return bnn
