"""Sequential stopping against 128 draws for every image, on a trained CIFAR-10 ResNet-20 run."""

import argparse
from functools import partial
from pathlib import Path

import torch
from peers import bayesian_torch_resnet20, mean_of_draws
from run_images import model_and_images
from speed import PEER_BATCH
from timing import describe_machine, race, seconds

from bayes_avu import predict, predict_sequential

DRAWS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument(
        "--antithetic", action=argparse.BooleanOptionalAction, default=True, help="mirrored pairs"
    )
    parser.add_argument("--race", action="store_true", help="also time it against bayesian-torch")
    arguments = parser.parse_args()
    model, clean, shifted = model_and_images(arguments.run, "test", arguments.images)
    model.sampling = model.sampling.but(antithetic=arguments.antithetic)
    rule, calibration = model.deferral, model.calibration
    stopping = partial(predict_sequential, model, threshold=rule, calibration=calibration)

    describe_machine()
    setup = seconds(lambda: predict(model, clean[:3], num_samples=DRAWS))
    print(f"Making {DRAWS} draws and their BatchNorm statistics, once: {setup:.1f} s")
    for name, x in (("clean", clean), ("shifted", shifted)):
        full = calibration.apply(predict(model, x, num_samples=DRAWS))
        fixed = calibration.apply(predict(model, x, num_samples=16))
        decisions = rule.accept(full)
        print(
            f"{name}: a fixed 16 draws agree on "
            f"{(rule.accept(fixed) == decisions).float().mean():.1%}"
        )
        for standard_errors in (None, 1.75):
            answers = stopping(x, standard_errors=standard_errors)
            same_label = (answers.predicted == full.predicted)[answers.accept]
            print(
                f"  standard_errors={standard_errors}: {answers.draws_used.float().mean():.1f} "
                "draws on average; decisions agree on "
                f"{(answers.accept == decisions).float().mean():.1%}, "
                f"and labels of the accepted on {same_label.float().mean():.1%}",
                flush=True,
            )
    if not arguments.race:
        return

    x = clean[:: max(1, len(clean) // 125)]
    contenders = {
        "bayes-avu, sequential": partial(stopping, x),
        "bayesian-torch, channels-last": partial(
            mean_of_draws,
            bayesian_torch_resnet20().to(memory_format=torch.channels_last).eval(),
            x,
            DRAWS,
            PEER_BATCH,
        ),
    }
    race(f"Decisions for {len(x)} clean images, up to {DRAWS} draws", contenders, 3, warm_up=0)


if __name__ == "__main__":
    main()
