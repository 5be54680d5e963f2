import math
import warnings

import pytest

from bayes_avu import runs
from bayes_avu.errors import PosteriorWarning
from bayes_avu.workflow.config.recipe_files import read_recipe
from bayes_avu.workflow.training.network import open_data


def test_scales_move_at_their_own_rate_and_a_run_says_how_far(tiny, tmp_path):
    recipe = tiny(method="svi", posterior__init_scale=0.01, training__scale_learning_rate=0.4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PosteriorWarning)
        runs.train(set=recipe, out=tmp_path, device="cpu")
    run = runs.open(tmp_path)
    logs = [scale.log().flatten().tolist() for scale in run.model.scales().values()]
    typical = math.exp(sum(map(sum, logs)) / sum(map(len, logs)))
    assert run.scale_growth == pytest.approx(typical / 0.01, rel=1e-3)
    assert run.scale_growth > 3
    assert f"{run.scale_growth:.3g} times as wide" in run.describe()
    assert f"{run.validation.mutual_information.mean():.2g} nats" in run.describe()


def test_draws_that_are_one_network_are_warned_of(tiny, tmp_path):
    recipe = tiny(method="svi", posterior__init_scale=1e-4, training__scale_learning_rate=1e-9)
    with pytest.warns(PosteriorWarning, match="in effect one network"):
        record = runs.train(set=recipe, out=tmp_path, device="cpu")
    assert record.scale_growth == pytest.approx(1, abs=1e-3)


def test_a_run_without_a_posterior_reports_none(all_runs):
    assert runs.open(all_runs["dropout"]).scale_growth is None
    assert "mutual information" not in runs.open(all_runs["dropout"]).describe()


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ({"training__epochs": 100}, 0.0043),  # 3 over 700 steps.
        ({"training__epochs": 1}, 0.03),
        ({"training__learning_rate": 0.001}, None),
        ({"prediction__batchnorm": "shared"}, None),
        ({"training__scale_learning_rate": 0.5}, 0.5),
    ],
)
def test_from_pretrained_weights_the_scales_rate_falls_with_the_steps(tiny, backbone, keys, rate):
    recipe, _ = open_data(read_recipe(None, tiny(model__pretrained=str(backbone), **keys)))
    assert recipe.training.scale_learning_rate == rate
