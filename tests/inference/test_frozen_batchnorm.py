import pytest
import torch
from support import convnet, images

from bayes_avu import AvUCElbo, BayesianClassifier, load, save


def layers_that_learn(bnn):
    before = {name: bnn.net[name].running_mean.clone() for name in (1, 4)}
    AvUCElbo(0).loss_and_grads(bnn.model, bnn.guide, images(), torch.zeros(12).long())
    return [name for name in before if not torch.equal(before[name], bnn.net[name].running_mean)]


@pytest.mark.parametrize("before_wrapping", [True, False])
def test_a_frozen_layer_stays_frozen_until_it_is_thawed(before_wrapping, tmp_path):
    net = convnet()
    net[1].train(not before_wrapping)
    bnn = BayesianClassifier(net, dataset_size=12)
    if not before_wrapping:
        bnn.net[1].eval()
    save(tmp_path / "model.safetensors", bnn.eval())
    loaded = load(tmp_path / "model.safetensors", net=convnet())
    for model in (bnn.posterior_as_prior(dataset_size=12), loaded, bnn):
        assert model.frozen_batch_norms == ("1",)
        assert layers_that_learn(model.train()) == [4]
    bnn.net[1].train()
    assert layers_that_learn(bnn.eval().train()) == [1, 4]


def test_a_whole_network_in_evaluation_mode_is_not_frozen():
    net = convnet().eval()
    net[6] = torch.nn.Linear(16, 3)
    bnn = BayesianClassifier(net, dataset_size=12)
    assert bnn.frozen_batch_norms == ()
    assert layers_that_learn(bnn) == [1, 4]


def test_layers_can_be_frozen_by_name():
    bnn = BayesianClassifier(convnet(), dataset_size=12)
    bnn.frozen_batch_norms = ["4"]
    assert layers_that_learn(bnn) == [1]
    with pytest.raises(ValueError, match="no BatchNorm layer called '0'"):
        bnn.frozen_batch_norms = ["0"]
