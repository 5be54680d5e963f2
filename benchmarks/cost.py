"""What Bayesian answers cost beside a plain network's: the shared trunk, novelty and loading."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
import torchvision
from timing import describe_machine, race, seconds

from bayes_avu import AvUCElbo, BayesianClassifier, fit_novelty, load, predict, save
from bayes_avu.models import bayesian_resnet20


def trunk() -> None:
    net, x = torchvision.models.resnet18(num_classes=10).eval(), torch.randn(32, 3, 224, 224)
    turned = (
        torchvision.models.resnet18(num_classes=10).eval().to(memory_format=torch.channels_last)
    )
    contenders = {
        "one plain pass": torch.no_grad()(partial(net, x)),
        "one plain pass, channels-last": torch.no_grad()(partial(turned, x)),
    }
    for select in ("fc", ["layer4", "fc"]):
        bnn = BayesianClassifier(net, dataset_size=1000, select=select)
        contenders[f"32 draws, select={select}"] = partial(
            predict, bnn, x, batchnorm="shared", max_memory_mb=4096
        )
    race("ResNet-18, 32 images of 224 pixels", contenders, rounds=7)

    bnn, y = BayesianClassifier(net, dataset_size=1000, select="fc"), torch.arange(16) % 10

    def step(elbo: AvUCElbo) -> None:
        elbo.differentiable_loss(bnn.model, bnn.guide, x[:16], y).backward()

    steps = {f"{n} particles": partial(step, AvUCElbo(num_particles=n)) for n in (1, 8)}
    race("A training step with only the head Bayesian", steps, rounds=7)


def _resnet20() -> BayesianClassifier:
    bnn = bayesian_resnet20(dataset_size=1000)
    bnn.set_reference(torch.randn(256, 3, 32, 32))
    bnn.novelty = fit_novelty(bnn, torch.randn(1000, 3, 32, 32))
    return bnn


def novelty() -> None:
    bnn = _resnet20()
    for count, rounds in ((256, 5), (1, 60)):
        work = partial(predict, bnn, torch.randn(count, 3, 32, 32))
        contenders = {"without novelty": partial(work, novelty=False), "with novelty": work}
        race(f"ResNet-20, 32 draws, {count} images", contenders, rounds)


def loading() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        save(path := Path(scratch, "model.safetensors"), _resnet20(), include_reference=False)
        models, x = [load(path) for _ in range(5)], torch.randn(1, 3, 32, 32)
    times = sorted(seconds(partial(predict, model, x)) for model in models)
    print(
        f"\nFrom a loaded ResNet-20 to its first answer, 32 draws: "
        f"{times[2]:.2f} s ({times[0]:.2f}–{times[-1]:.2f})"
    )


def main() -> None:
    parts = {part.__name__: part for part in (trunk, novelty, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    describe_machine()
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
