"""Run under torchrun by test_distributed.py, which also imports `steps` as the one-process case."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import save_file

from bayes_avu._support.runtime import rank, running_on, sum_across_ranks, world_size
from bayes_avu.cli import main
from bayes_avu.workflow.config.recipe_files import read_recipe
from bayes_avu.workflow.pipeline.features import Backbone
from bayes_avu.workflow.training.network import new_model
from bayes_avu.workflow.training.trainer import Objective, distributed

CASES = [
    ("svi-avuc", "balanced", 16),
    ("svi-avuc", "paper", 15),
    ("svi-avuc", "area", 16),
    ("vanilla-avuc", "soft", 15),
]


def steps(method, variant, batch_size):
    """The loss, gradients, BatchNorm statistics and threshold of the step after the warm-up."""
    keys = {"method": method, "avuc.variant": variant, "avuc.warmup_epochs": 1}
    recipe = read_recipe(
        None, keys | {"model.name": "resnet8", "data.channels": 3, "posterior.particles": 2}
    )
    model = new_model(recipe, list("abc"), 100, torch.device("cpu")).double()
    objective = Objective(model, 0, recipe, steps_per_epoch=1)
    wrapped = distributed(objective)
    for step in range(2):
        torch.manual_seed(step)
        x, y = torch.randn(batch_size, 3, 8, 8).double(), torch.randint(3, (batch_size,))
        x, y = x[rank() :: world_size()], y[rank() :: world_size()]
        model.zero_grad()
        loss = wrapped(x, y) * (len(x) / batch_size)
        (loss * world_size()).backward()
    assert objective.terms[2] > 0
    return {
        "loss": sum_across_ranks(loss.detach()),
        "gradients": torch.cat([parameter.grad.flatten() for parameter in model.parameters()]),
        "statistics": torch.cat([buffer.flatten() for buffer in model.buffers()]),
        "threshold": torch.tensor(objective.avuc.state_dict()["threshold"], dtype=torch.float64),
    }


if __name__ == "__main__":
    with running_on("cpu"):
        for index, case in enumerate(CASES):
            save_file(steps(*case), Path(sys.argv[1], f"{index}-{rank()}"))
        for command in json.loads(sys.argv[2]):
            with patch.object(
                Backbone, "compute", autospec=True, side_effect=Backbone.compute
            ) as spy:
                main(command, standalone_mode=False)
        computed = sum(len(call.args[1]) for call in spy.call_args_list)
        Path(sys.argv[1], f"computed-{rank()}").write_text(str(computed))
