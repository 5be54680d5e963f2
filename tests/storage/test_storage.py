import subprocess
import sys

import pytest
import torch
from support import bayesian_convnet, convnet, images
from torch import nn

from bayes_avu import (
    BayesianClassifier,
    Calibration,
    Ensemble,
    Preprocessing,
    fit_deferral,
    load,
    predict,
    save,
)
from bayes_avu._support.tensor_files import write_tensors
from bayes_avu.models import bayesian_resnet8, resnet8


def test_a_fresh_process_gives_identical_seeded_predictions(tmp_path):
    bnn = bayesian_resnet8(dataset_size=10)
    bnn(torch.randn(16, 3, 8, 8))
    save(tmp_path / "model.safetensors", bnn)
    inputs = "torch.linspace(-2, 2, 576).view(3, 3, 8, 8)"
    program = (
        "import torch, bayes_avu as b; torch.set_num_threads(1); m = b.load('model.safetensors');"
        f"print(b.predict(m, {inputs}, num_samples=3, seed=5).logits.tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.strip() == str(predict(bnn, eval(inputs), num_samples=3, seed=5).logits.tolist())


def test_everything_comes_back(tmp_path):
    bnn = bayesian_convnet(
        moped_delta=0.3, select=["0", "4.bias"], kl_weight=0.4, prior_scale=2
    ).double()
    bnn.net[0].weight.data += 1
    extras = {
        "calibration": Calibration(1.5, 0.4),
        "deferral": fit_deferral(predict(bnn, images(), num_samples=2), review_budget=0.5),
        "class_names": ["é", "=1", "猫"],
        "preprocessing": Preprocessing(6, (0.1, 0.2), (0.3, 0.4)),
    }
    save(tmp_path / "m", bnn, **extras)
    loaded = load(tmp_path / "m", net=convnet())
    torch.testing.assert_close(loaded.state_dict(), bnn.state_dict(), atol=0, rtol=0)
    assert (loaded.kl(), loaded.kl_weight, loaded.dataset_size) == (bnn.kl(), 0.4, 100)
    assert {name: getattr(loaded, name) for name in extras} == extras


def test_reference_inputs_can_be_left_out(tmp_path):
    bnn = bayesian_convnet()
    secret = bnn.reference.inputs[0].numpy().tobytes()
    for include in (True, False):
        save(tmp_path / "m", bnn, include_reference=include)
        assert (secret in (tmp_path / "m").read_bytes()) == include
    assert load(tmp_path / "m", net=convnet()).reference.inputs is None


def test_ordinary_networks_and_tied_weights(tmp_path):
    x = torch.randn(2, 3, 8, 8)
    for model in (resnet8(), Ensemble([resnet8(dropout=0.2), resnet8(dropout=0.2)], dropout=True)):
        save(tmp_path / "m", model)
        before, after = (predict(m, x, num_samples=4).logits for m in (model, load(tmp_path / "m")))
        assert torch.equal(before, after)
    tied = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    tied[1].weight = tied[0].weight
    save(tmp_path / "m", BayesianClassifier(tied, dataset_size=1))
    loaded = load(tmp_path / "m", net=tied).net
    assert loaded[1].weight is loaded[0].weight


def test_files_that_do_not_fit_are_named(tmp_path):
    save(tmp_path / "own", bayesian_convnet())
    (tmp_path / "cut").write_bytes((tmp_path / "own").read_bytes()[:-9])
    torch.save({}, tmp_path / "pickle")
    write_tensors(tmp_path / "future", ("model", 99), {}, {})
    write_tensors(tmp_path / "other", ("checkpoint", 1), {}, {})
    for name, net, message in (
        ("own", None, "net=YourNetwork"),
        ("own", convnet(5), r"(?s)does not fit.*6\.weight"),
        ("cut", None, "not a whole"),
        ("pickle", None, "never opened"),
        ("future", None, "upgrade"),
        ("other", None, "not a bayes-avu model"),
    ):
        with pytest.raises(ValueError, match=message):
            load(tmp_path / name, net=net)
