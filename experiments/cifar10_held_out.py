"""Try each variant of the AvUC term on held-out images: those that validate one finished run."""

import argparse
import itertools

from study.answers import ValidationAnswers
from study.figures import Calibrated
from study.held_out import fit_held_out

from bayes_avu import runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=runs.open)
    answers = ValidationAnswers(parser.parse_args().run, "auto")
    columns = ("shift_ece", "shift_nll", "error_auroc", "shift_avu_area", "shift_coverage")
    variants = ("balanced", "soft", "paper", "stop_gradient", "area")
    print("variant, beta:", *columns)
    for variant, beta in [("soft", 0), *itertools.product(variants, (1, 3))]:
        fit = fit_held_out(answers.halves[0], answers.perturbed, beta, variant)
        row = Calibrated.of(answers, fit).figures()
        print(f"{variant}, {beta}:", *(f"{100 * row[name]:.2f}" for name in columns))


if __name__ == "__main__":
    main()
