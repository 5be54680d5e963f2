"""Compare the temperature objectives, and fit a deferral rule, on one network's stored logits."""

import argparse
from pathlib import Path

import numpy as np

from bayes_avu import Calibration, Prediction, fit_avuts, fit_deferral, fit_temperature, metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", type=Path, help="val_logits, val_labels, test_logits, test_labels, shifted_logits"
    )
    arrays = dict(np.load(parser.parse_args().file))

    def sets(factor: float) -> list[Prediction]:
        owners = {"val": "val", "test": "test", "shifted": "test"}
        return [
            Prediction(factor * arrays[f"{n}_logits"], arrays[f"{o}_labels"])
            for n, o in owners.items()
        ]

    validation, test, shifted = sets(1)
    fits = {("none", 1.0): Calibration(1, 0), ("NLL", 1.0): fit_temperature(validation)}
    fits |= {(name, 1.0): fit_avuts(validation, objective=name) for name in ("paper", "counts")}
    fits |= {("balanced", factor): fit_avuts(sets(factor)[0]) for factor in (1.0, 0.25, 3.0)}
    print("objective  logits ×      T  clean ECE  clean UCE  shift ECE  shift UCE")
    for (name, factor), calibration in fits.items():
        calibrated = map(calibration.apply, sets(factor)[1:])
        cells = "".join(f"{m(p):11.2%}" for p in calibrated for m in (metrics.ece, metrics.uce))
        print(f"{name:10}{factor:9g}{calibration.temperature:7.3f}{cells}")

    half = len(validation) // 2
    for name, calibration, fitting in (
        ("uncalibrated, all validation data", Calibration(1, 0), validation),
        (
            "AvUTS on one half, the rule on the other",
            fit_avuts(validation[:half]),
            validation[half:],
        ),
    ):
        rule = fit_deferral(calibration.apply(fitting), max_risk=0.03)
        print(f"\nDeferral at 3% risk; {name}")
        for kind, data in (("clean", test), ("shifted", shifted)):
            accepted = rule.accept(calibration.apply(data))
            risk = (data.predicted != data.labels)[accepted].float().mean()
            print(f"  {kind}: accepts {accepted.float().mean():.1%}, of which {risk:.1%} are wrong")


if __name__ == "__main__":
    main()
