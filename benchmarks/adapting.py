"""What `--adapt` gains and loses on batches of CIFAR-10, under shifts that did not tune it.

Usage: python benchmarks/adapting.py CIFAR10_FOLDER RESNET20.safetensors

A shifted network favours some classes. Batches of those have the most to lose, so they are tried.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torchvision.transforms.v2.functional as edit
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from bayes_avu import Novelty, Preprocessing, corrupt, load, models, predict, save
from bayes_avu.deploy.adaptation import predict_adapted
from bayes_avu.prediction.features import Extractor

BATCH, PLACES = 100, torch.arange(32)
SHIFTS = {
    "swapped channels": lambda x: x[:, [2, 0, 1]],
    "scan lines": lambda x: x * (PLACES[:, None] % 2),
    "checkerboard": lambda x: x + 60 * ((PLACES // 2 + PLACES[:, None] // 2) % 2) - 30,
    "ghost": lambda x: (x + x.roll((3, 3), (2, 3))) / 2,
    "oversharpened": lambda x: edit.adjust_sharpness(x.byte(), 12),
    "dithered": lambda x: 255 * (x > 255 * torch.rand(x.shape)),
    "glare": lambda x: x + 6 * PLACES,
    "torn rows": lambda x: torch.where(PLACES[:, None] % 4 < 2, x, x.roll(3, 3)),
}
# Under these, the plain network answers most images with one class.
STRONG_SHIFTS = {
    "uniform noise": lambda x: x + 130 * (torch.rand(x.shape) - 0.5),
    "grey grain": lambda x: x + 32 * torch.randn(x[:, :1].shape),
    "white specks": lambda x: x + 255 * (torch.rand(x[:, :1].shape) < 0.12),
    "box blur": lambda x: torch.nn.functional.avg_pool2d(x, 5, 1, 2, count_include_pad=False),
    "washed out and grainy": lambda x: x / 4 + 100 + 8 * torch.randn(x.shape),
}
CORRUPTED = ("shot_noise", "impulse_noise", "glass_blur", "zoom_blur", "pixelate", "frost")
standardised = Preprocessing(32, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def read(folder: Path, chosen: slice) -> tuple[Tensor, Tensor]:
    names, paths = sorted(folder.iterdir()), sorted(folder.glob("*/*"))[chosen]
    pixels = torch.tensor(np.stack([np.asarray(Image.open(path)) for path in paths]))
    return pixels.permute(0, 3, 1, 2), torch.tensor([names.index(path.parent) for path in paths])


def corrupted(name: str, level: int, pixels: Tensor) -> Tensor:
    return corrupt(pixels.byte(), name, level)


def main(data: str, weights: str) -> None:
    torch.manual_seed(0)
    net = models.resnet20().eval()
    net.load_state_dict(load_file(weights))
    pixels, labels = read(Path(data, "train"), slice(0, None, 50))
    extractor = Extractor(net, "linear", x := standardised(pixels))
    found, members = extractor(x, moments=True), torch.eye(10)[labels].T
    moments = extractor.class_moments(members @ found["moments"], members.sum(1))
    novelty = Novelty.fit(extractor.watched, extractor.by_layer(found["descriptors"]))
    with TemporaryDirectory() as scratch:
        save(file := Path(scratch, "model.safetensors"), net, novelty=novelty)
        model = load(file, net=net)
    pixels, _ = read(Path(data, "test"), slice(0, None, 20))
    reference = predict(model, standardised(pixels)).outcomes
    pixels, labels = read(Path(data, "test"), slice(1, None, 2))  # The even ones tuned it.
    gains = defaultdict(list)

    def try_batch(kind: str, shift: Callable[[Tensor], Tensor], classes: Tensor) -> Tensor:
        pool = torch.isin(labels, classes).nonzero()[:, 0]
        batch = pool[torch.randperm(len(pool))[:BATCH]]
        x = standardised(shift(pixels[batch].float()).clamp(0, 255).byte())
        adapted, _ = predict_adapted(model, x, moments, reference)
        plain = adapted.logits[0].argmax(1)
        right = [int((guess == labels[batch]).sum()) for guess in (plain, adapted.predicted)]
        gains[kind].append(right)
        return plain.bincount(minlength=10).argsort(descending=True)

    for kind, shifts in (("other", SHIFTS), ("strong", STRONG_SHIFTS)):
        for shift in shifts.values():
            favoured = try_batch(f"mixed, {kind} shifts", shift, torch.arange(10))
            for place in range(3):
                try_batch("one class", shift, favoured[place])
            try_batch("two classes", shift, favoured[:2])
    for name in CORRUPTED:
        for level in (3, 5):
            try_batch("mixed, corrupted", partial(corrupted, name, level), torch.arange(10))
    for kind, counts in gains.items():
        plain, adapted = 100 * np.array(counts).T / BATCH
        print(
            f"{kind}: {len(plain)} batches, {plain.mean():.1f}% right, "
            f"adapted {adapted.mean():.1f}%; "
            f"changes from {(adapted - plain).min():+.0f} to {(adapted - plain).max():+.0f} points"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
