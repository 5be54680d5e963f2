import copy

import pytest
import torch
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn
from support import convnet, images
from torch import nn

from bayes_avu import fit_posterior, from_bayesian_torch, load, predict, save


def test_the_scales_follow_a_linear_layers_exact_fisher_information():
    net = nn.Linear(4, 3, bias=False)
    x = torch.randn(2000, 4) * torch.tensor([0.1, 1, 1, 3])
    bnn = fit_posterior(net, x, validation=x[:200], dataset_size=50)
    probs = net(x).softmax(1).detach()
    fisher = (probs * (1 - probs)).T @ x.square() / len(x)
    ratios = bnn.scales()["weight"] * (50 * fisher + 1 / net.weight.square().mean()).sqrt()
    assert ratios.max() < 1.25 * ratios.min()
    assert bnn.means()["weight"].equal(net.weight)


def test_the_draws_disagree_by_the_share_aimed_at_and_keep_the_statistics(tmp_path):
    net, x = convnet().eval(), images(200)
    net[-1].weight.data *= 30
    before = copy.deepcopy(net.state_dict())
    bnn = fit_posterior(net, [(x[:30], torch.zeros(30))], validation=x[100:])
    answer = predict(bnn, x[100:])
    assert bnn.dataset_size == 30
    assert 0.2 < answer.mutual_information.mean() / answer.entropy.mean() < 0.4
    torch.testing.assert_close(net.state_dict(), before)
    save(tmp_path / "m", bnn)
    assert predict(load(tmp_path / "m", net=convnet()), x[100:]).logits.equal(answer.logits)
    assert fit_posterior(net, x, validation=x, select="6").bayesian_names == ["6.weight", "6.bias"]


def theirs(kind, rho):
    net = convnet()
    net(images(50))
    prior = {"prior_mu": 0.0, "prior_sigma": 1.0, "moped_enable": False}
    dnn_to_bnn(net, prior | {"posterior_mu_init": 0.0, "posterior_rho_init": rho, "type": kind})
    return net.eval()


@pytest.mark.parametrize("kind", ["Reparameterization", "Flipout"])
@torch.no_grad()
def test_it_answers_as_bayesian_torch_does(kind):
    x, narrow, wide = images(6), theirs(kind, -30.0), theirs(kind, -3.0)
    checkpoint = {"state_dict": {f"module.{key}": t for key, t in narrow.state_dict().items()}}
    bnn = from_bayesian_torch(convnet(), checkpoint, dataset_size=10)
    torch.testing.assert_close(predict(bnn, x).logits[0], narrow(x), atol=1e-5, rtol=0)
    bnn = from_bayesian_torch(convnet(), wide.state_dict(), dataset_size=10)
    ours = predict(bnn, x, num_samples=500).logits
    expected = torch.stack([wide(x) for _ in range(500)])
    assert ((ours.mean(0) - expected.mean(0)).abs() < 0.25 * expected.std(0)).all()
    assert (ours.std(0) / expected.std(0)).mean() == pytest.approx(1, abs=0.08)


def test_another_network_or_a_plain_state_dict_is_refused():
    with pytest.raises(ValueError, match="not the plain twin"):
        from_bayesian_torch(convnet(4), theirs("Flipout", -3.0).state_dict(), dataset_size=1)
    with pytest.raises(ValueError, match="not bayesian-torch's"):
        from_bayesian_torch(convnet(), convnet().state_dict(), dataset_size=1)
