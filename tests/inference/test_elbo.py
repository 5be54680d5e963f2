import json

import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from support import bayesian_convnet, images
from torch import nn
from torch.distributions import Normal, kl_divergence

from bayes_avu import AvUCElbo, BayesianClassifier, avuc_loss, fit_threshold, predict


def linear(size=200, **options):
    options = {"init_scale": 0.3} | options
    return BayesianClassifier(nn.Linear(3, 3).double(), dataset_size=size, **options)


def batch(count=12):
    return torch.randn(count, 3).double(), torch.randint(3, (count,))


def seeded(loss, *arguments):
    torch.manual_seed(1)
    return loss(*arguments)


def regression(x, y=None):
    weight = pyro.sample("weight", dist.Normal(x.new_zeros(3, 3), 1).to_event(2))
    logits = (x[:, None] @ weight)[..., 0, :]
    with pyro.plate("data", len(x)):
        pyro.sample("label", dist.Categorical(logits=logits), obs=y)


def gradients(bnn):
    values = torch.cat([parameter.grad.flatten() for parameter in bnn.parameters()])
    bnn.zero_grad()
    return values


@pytest.mark.parametrize("vectorize", [False, True])
def test_all_entry_points_agree_and_differ_from_beta_zero(vectorize):
    bnn, data = linear(), batch()
    options = {"num_particles": 3, "vectorize_particles": vectorize, "max_plate_nesting": 1}
    elbo, pair = AvUCElbo(2.0, 0.9, **options), (bnn.model, bnn.guide)
    value = seeded(elbo.loss_and_grads, *pair, *data)
    gradient = gradients(bnn)
    assert seeded(elbo.loss, *pair, *data) == pytest.approx(value)
    assert sum(elbo.terms) == pytest.approx(value)
    module = elbo(*pair)
    assert set(module.parameters()) == set(bnn.parameters())
    for loss in (seeded(elbo.differentiable_loss, *pair, *data), seeded(module, *data)):
        loss.backward()
        assert loss.item() == pytest.approx(value)
        torch.testing.assert_close(gradients(bnn), gradient)
    assert seeded(AvUCElbo(0.0, **options).loss_and_grads, *pair, *data) < value - 1
    assert not torch.allclose(gradients(bnn), gradient)


@pytest.mark.parametrize("vectorize", [False, True])
def test_beta_zero_is_the_stock_elbo(vectorize):
    options = {"num_particles": 2, "vectorize_particles": vectorize, "max_plate_nesting": 1}
    data, bnn, guide = batch(), linear(), AutoNormal(regression)
    guide(*data)
    for ours, stock, model, its_guide, module in (
        (AvUCElbo(0, **options), Trace_ELBO(**options), regression, guide, guide),
        (AvUCElbo(0, **options), TraceMeanField_ELBO(**options), bnn.model, bnn.guide, bnn),
        (
            AvUCElbo(0, analytic_kl=False, **options),
            Trace_ELBO(**options),
            bnn.model,
            bnn.guide,
            bnn,
        ),
    ):
        value = seeded(ours.loss_and_grads, model, its_guide, *data)
        gradient = gradients(module)
        assert value == pytest.approx(seeded(stock.loss_and_grads, model, its_guide, *data))
        torch.testing.assert_close(gradient, gradients(module))


@pytest.mark.parametrize(("size", "count"), [(200, 12), (2000, 12), (2000, 5)])
@pytest.mark.parametrize("uncertainty", ["entropy", "mutual_information"])
def test_the_term_is_n_times_the_loss_of_the_elbos_own_particles(size, count, uncertainty):
    bnn, (x, y), seen = linear(size), batch(count), []
    bnn.net.register_forward_hook(lambda _, __, logits: seen.append(logits))
    elbo = AvUCElbo(3.0, 0.5, variant="paper", uncertainty=uncertainty, num_particles=2)
    elbo.loss(bnn.model, bnn.guide, x, y)
    assert len(seen) == 2
    loss = avuc_loss(torch.stack(seen), y, threshold=0.5, uncertainty=uncertainty)
    assert elbo.terms.avuc == pytest.approx(3 * size * loss.item())
    nll = nn.functional.cross_entropy(torch.cat(seen), y.repeat(2))
    assert elbo.terms.nll == pytest.approx(size * nll.item())


@pytest.mark.parametrize("weight", [0, 0.1, 1])
@pytest.mark.parametrize("delta", [None, 0.5])
def test_the_kl_is_the_weighted_closed_form_sum_and_has_its_gradient(weight, delta):
    bnn = bayesian_convnet(kl_weight=weight, prior_scale=0.7, moped_delta=delta)
    centres = {name: mean.detach() * bool(delta) for name, mean in bnn.means().items()}
    with torch.no_grad():
        for mean in bnn.means().values():
            mean += 0.3
    closed_form = sum(
        kl_divergence(Normal(mean, bnn.scales()[name]), Normal(centres[name], 0.7)).sum()
        for name, mean in bnn.means().items()
    )
    elbo = AvUCElbo(threshold=0.5)
    elbo.loss(bnn.model, bnn.guide, images(), torch.zeros(12).long())
    assert elbo.terms.kl == pytest.approx(weight * closed_form.item(), rel=1e-5, abs=1e-4)
    parameters = [*bnn.means().values(), *bnn.raw_scales]
    ours, theirs = (torch.autograd.grad(kl, parameters) for kl in (bnn.kl(), closed_form))
    torch.testing.assert_close(ours, theirs)


def test_another_guide_on_our_model_gets_the_monte_carlo_kl():
    bnn, data = linear(), batch()
    guide = AutoNormal(bnn.model)
    guide(*data)
    ours, stock = (seeded(e.loss, bnn.model, guide, *data) for e in (AvUCElbo(0), Trace_ELBO()))
    assert ours == pytest.approx(stock)


def test_two_particle_gradients_pass_a_finite_difference_check():
    bnn, data = linear(20), batch()
    elbo = AvUCElbo(2.0, 0.9, variant="balanced", num_particles=2)
    seeded(elbo.loss_and_grads, bnn.model, bnn.guide, *data)
    for parameter in bnn.parameters():
        direction, ends = torch.randn_like(parameter), []
        for move in (1e-6, -2e-6, 1e-6):
            parameter.data += move * direction
            ends.append(seeded(elbo.loss, bnn.model, bnn.guide, *data))
        slope = (parameter.grad * direction).sum().item()
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-4)


def test_a_constrained_latent_keeps_its_jacobian():
    def model():
        pyro.sample("z", dist.LogNormal(0.0, 1.0))
        pyro.sample("label", dist.Categorical(logits=torch.zeros(2)), obs=torch.tensor(0))

    guide = AutoNormal(model)
    elbo = AvUCElbo(threshold=0.3, num_particles=64, vectorize_particles=True)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), elbo)
    for _ in range(150):
        svi.step()
    assert abs(guide.locs.z.item()) < 0.2


def test_all_particles_of_a_step_see_the_same_subsample():
    (x, y), seen = batch(100), []

    def model():
        weight = pyro.sample("weight", dist.Normal(x.new_zeros(3, 3), 1).to_event(2))
        with pyro.plate("data", 100, subsample_size=10) as rows:
            seen.append((rows.tolist(), x[rows] @ weight))
            pyro.sample("label", dist.Categorical(logits=seen[-1][1]), obs=y[rows])

    guide, elbo = AutoNormal(model), AvUCElbo(1.0, 0.9, variant="paper", num_particles=3)
    guide()
    seen.clear()
    elbo.loss(model, guide)
    elbo.loss(model, guide)
    rows, logits = zip(*seen, strict=True)
    assert rows[0] == rows[1] == rows[2] != rows[3] == rows[4] == rows[5]
    loss = avuc_loss(torch.stack(logits[3:]), y[rows[3]], threshold=0.9)
    assert elbo.terms.avuc == pytest.approx(100 * loss.item())


def test_a_discrete_latent_gets_the_terms_gradient_too():
    options, y = 3 * torch.randn(2, 8, 3), torch.randint(3, (8,))
    preference, chosen = torch.zeros((), requires_grad=True), []

    def model():
        chosen.append(pyro.sample("z", dist.Bernoulli(0.5)))
        pyro.sample("label", dist.Categorical(logits=options[int(chosen[-1])]).to_event(1), obs=y)

    def guide():
        pyro.sample("z", dist.Bernoulli(logits=preference))

    elbo = AvUCElbo(1.0, 0.5)
    with_term, without = (
        torch.autograd.grad(seeded(e.differentiable_loss, model, guide), preference)[0]
        for e in (elbo, AvUCElbo(0))
    )
    expected = elbo.terms.avuc * (chosen[0].item() - 0.5)
    assert (with_term - without).item() == pytest.approx(expected, rel=1e-4)


def test_the_threshold_is_learned_after_the_warm_up_and_then_fixed():
    bnn, (x, y) = linear(init_scale=1e-6), batch(60)
    elbo = AvUCElbo(warmup_steps=3)
    svi = SVI(bnn.model, bnn.guide, pyro.optim.SGD({"lr": 0.0}), elbo)
    for _ in range(3):
        assert elbo.threshold is None
        svi.step(x, y)
        state = elbo.state_dict()
        svi.evaluate_loss(*batch())
        assert elbo.state_dict() == state
    assert elbo.threshold == pytest.approx(fit_threshold(predict(bnn, (x, y))), rel=1e-4)
    learned = elbo.threshold
    svi.step(*batch())
    assert elbo.terms.avuc > 0
    assert elbo.threshold == learned
    restored = AvUCElbo()
    restored.load_state_dict(json.loads(json.dumps(elbo.state_dict())))
    assert restored.threshold == learned


def test_a_given_threshold_waits_for_a_given_warm_up_and_stays():
    bnn, elbo, applied = linear(), AvUCElbo(threshold=0.9, warmup_steps=2), []
    for _ in range(4):
        elbo.differentiable_loss(bnn.model, bnn.guide, *batch())
        applied.append(elbo.terms.avuc > 0)
    assert applied == [False, False, True, True]
    assert elbo.threshold == 0.9


def test_the_default_warm_up_is_two_passes_over_the_data():
    bnn, elbo, steps = linear(360), AvUCElbo(), 0
    while elbo.threshold is None:
        elbo.differentiable_loss(bnn.model, bnn.guide, *batch(12))
        assert elbo.terms.avuc == 0
        steps += 1
    assert steps == 60


def test_beta_ramps_up_and_the_threshold_can_be_refitted():
    bnn, data, terms = linear(), batch(), []
    ramped, refitted = AvUCElbo(1.0, 0.9, ramp_steps=3), AvUCElbo(1.0, 0.1, refit_steps=1)
    for _ in range(5):
        seeded(ramped.differentiable_loss, bnn.model, bnn.guide, *data)
        terms.append(ramped.terms.avuc)
    assert [term / terms[-1] for term in terms] == pytest.approx([0.25, 0.5, 0.75, 1, 1])
    refitted.differentiable_loss(bnn.model, bnn.guide, *data)
    assert refitted.threshold > 0.5


def test_a_users_model_and_autoguide_train_through_stock_svi():
    x = torch.randn(200, 3)
    y = (x + 0.3 * torch.randn(200, 3)).argmax(1)
    guide, elbo = AutoNormal(regression), AvUCElbo(num_particles=2, vectorize_particles=True)
    svi = SVI(regression, guide, pyro.optim.Adam({"lr": 0.1}), elbo)
    for _ in range(70):
        svi.step(x, y)
    assert elbo.terms.avuc > 0
    prediction = predict(regression, (x, y), guide=guide, num_samples=4)
    assert (prediction.predicted == y).float().mean() > 0.8
    assert prediction.mutual_information.min() > 0


def test_under_autocast_the_weights_and_the_loss_stay_float32():
    bnn, elbo = bayesian_convnet(), AvUCElbo(threshold=0.5)
    x, y = images(), torch.randint(3, (12,))
    with torch.autocast("cpu", torch.bfloat16):
        loss = elbo.differentiable_loss(bnn.model, bnn.guide, x, y)
        trace = poutine.trace(bnn.guide).get_trace(x, y)
    assert loss.dtype == trace.nodes["0.weight"]["value"].dtype == torch.float32
    assert elbo.terms.kl == pytest.approx(0.1 * bnn.kl().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"uncertainty": "mutual_information"}, "2 draws"),
        ({"beta": -1}, "beta"),
        ({"variant": "x"}, "one of"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        AvUCElbo(**options)


@pytest.mark.parametrize("stop", [2, 4])
def test_the_loss_modules_state_resumes_the_warm_up_and_the_threshold(stop):
    (first, whole), (second, resumed) = (
        (elbo, elbo(bnn.model, bnn.guide))
        for elbo, bnn in ((AvUCElbo(warmup_steps=3, ramp_steps=4), linear()) for _ in range(2))
    )
    data = batch(60)
    for _ in range(stop):
        whole(*data)
    state = safetensors.torch.load(safetensors.torch.save(whole.state_dict()))
    resumed.load_state_dict(state)
    for _ in range(3):
        assert seeded(resumed, *data) == seeded(whole, *data)
    assert second.state_dict() == first.state_dict()
    assert second.terms.avuc > 0
    del state["_extra_state"]  # As in a checkpoint of an earlier release.
    resumed.load_state_dict(state)
