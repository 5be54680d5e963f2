import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from bayes_avu import AvUCElbo, BayesianClassifier, predict

KINDS = ["local", "flipout"]


class Pooled(nn.Module):
    """Averages over positions, which would shrink noise that is drawn anew at each."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        out = self.layer(x)
        return out.mean(1) if isinstance(self.layer, nn.Linear) else out.flatten(2).mean(2)


@pytest.mark.parametrize("noise", KINDS)
@pytest.mark.parametrize(
    ("make", "shape", "inputs"),
    [
        (lambda: nn.Linear(4, 2), (4,), 4),
        (lambda: Pooled(nn.Linear(4, 2)), (5, 4), 4),
        (lambda: Pooled(nn.Conv1d(4, 2, 3, groups=2)), (4, 9), 6),
        (lambda: Pooled(nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")), (2, 4, 4), 18),
    ],
)
def test_each_example_gets_the_variance_of_a_draw(noise, make, shape, inputs):
    """On inputs of 2, a logit has the variance (4 × inputs + 1) × scale²."""
    bnn = BayesianClassifier(make(), dataset_size=1, init_scale=0.5, noise=noise)
    x = torch.full((12, *shape), 2.0)
    passes = torch.stack([bnn(x).detach() for _ in range(120)])
    within_batch = passes.var(1).mean().item()
    assert within_batch == pytest.approx((4 * inputs + 1) / 4, rel=0.15)
    torch.testing.assert_close(passes.mean((0, 1)), bnn.net(x)[0], atol=0.25, rtol=0)


def test_the_gradient_keeps_its_mean_and_loses_variance():
    net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(9, 3))
    x, y, count = torch.randn(4, 2, 4).repeat(8, 1, 1), torch.arange(32) % 2, 200
    found = {}
    for noise in ("shared", *KINDS):
        bnn = BayesianClassifier(net, dataset_size=32, init_scale=0.6, noise=noise)
        losses = (cross_entropy(bnn(x), y) for _ in range(count))
        each = [torch.autograd.grad(loss, list(bnn.parameters())) for loss in losses]
        found[noise] = torch.stack([torch.cat([g.flatten() for g in step]) for step in each])
    for noise in KINDS:
        error = ((found[noise].var(0) + found["shared"].var(0)) / count).sqrt()
        scores = (found[noise].mean(0) - found["shared"].mean(0)) / error
        assert scores.square().mean() < 2
        assert (found[noise].mean(0) / error).square().mean() > 10  # A wrong mean would show.
        assert found[noise].var(0).sum() < found["shared"].var(0).sum() / 3


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.recomputed, self.last = (nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        self.hidden = checkpoint(self.recomputed, self.twice(self.twice(x)), use_reentrant=False)
        return self.last(self.hidden)


@pytest.mark.parametrize("noise", KINDS)
def test_reused_and_checkpointed_layers_keep_a_shared_draw(noise):
    bnn = BayesianClassifier(Twice(), dataset_size=1, init_scale=0.5, noise=noise)
    logits = bnn(torch.ones(8, 3))
    logits.sum().backward()
    assert bnn.net.hidden.std(0).max() < 1e-6
    assert logits.std(0).min() > 0.01


@pytest.mark.parametrize("noise", KINDS)
@pytest.mark.parametrize("vectorize", [False, True])
def test_it_changes_training_only_and_reaches_every_particle(noise, vectorize):
    net, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3)), torch.ones(16, 3)
    bnn, plain = (
        BayesianClassifier(net, dataset_size=16, select="1", init_scale=0.5, noise=kind)
        for kind in (noise, "shared")
    )
    seen, bnn.generator = [], torch.Generator().manual_seed(0)

    def model(x, y):
        seen.append(bnn.model(x, y).detach().reshape(-1, 16, 3))

    before = torch.get_rng_state()
    elbo = AvUCElbo(0, num_particles=3, vectorize_particles=vectorize, max_plate_nesting=1)
    with torch.autocast("cpu", torch.bfloat16):
        elbo.loss_and_grads(model, bnn.guide, x, torch.arange(16) % 3)
    assert torch.equal(torch.get_rng_state(), before)
    assert len(particles := torch.cat(seen)) == 3
    assert particles.std(1).min() > 0.05
    assert not particles[1].allclose(particles[2], atol=0.05)
    seen.clear()
    elbo.loss(model, bnn.guide, x, torch.arange(16) % 3)
    assert torch.cat(seen).std(1).max() < 1e-6
    assert torch.equal(*(predict(b, x, num_samples=2).logits for b in (bnn, plain)))


def test_a_bad_or_useless_noise_is_named():
    with pytest.raises(ValueError, match="Did you mean flipout"):
        BayesianClassifier(nn.Linear(2, 2), dataset_size=1, noise="flip")
    bnn = BayesianClassifier(nn.Embedding(3, 2), dataset_size=1, noise="local")
    with pytest.warns(UserWarning, match="changes nothing"):
        bnn(torch.arange(3))
