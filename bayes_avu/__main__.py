"""`python -m bayes_avu`, which `torchrun -m bayes_avu` needs."""

from bayes_avu.cli import main

main(prog_name="bayes-avu")
