import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch.nn.functional import one_hot

from bayes_avu import AvUCElbo, avuc_loss


def guide():
    pass


def term(model, **options):
    elbo = AvUCElbo(1.0, 0.5, variant="paper", **options)
    elbo.loss(model, guide)
    return elbo.terms.avuc


def expected(logits, labels):
    return pytest.approx(labels.numel() * avuc_loss(logits, labels, threshold=0.5).item(), rel=1e-4)


def observing(distribution, value, mask=True):
    def model():
        pyro.deterministic("noted", torch.ones(()))
        pyro.factor("penalty", torch.zeros(()))
        with pyro.plate("data", 8), poutine.mask(mask=mask):
            pyro.sample("label", distribution, obs=value)

    return model


@pytest.fixture(
    params=[{}, {"num_particles": 8, "vectorize_particles": True, "max_plate_nesting": 1}]
)
def particles(request):
    return request.param


def test_every_kind_of_label_site_gives_the_same_term(particles):
    z, labels = 3 * torch.randn(8), torch.randint(2, (8,))
    logits = torch.stack([torch.zeros(8), z], 1)
    for distribution, value in (
        (dist.Categorical(logits=logits), labels),
        (dist.Categorical(probs=logits.softmax(-1)), labels),
        (dist.OneHotCategorical(logits=logits), one_hot(labels, 2).float()),
        (dist.Bernoulli(logits=z), labels.float()),
        (dist.Bernoulli(logits=z[:, None]).to_event(1), labels[:, None].float()),
    ):
        assert term(observing(distribution, value), **particles) == expected(logits, labels)


def test_particles_examples_and_classes_may_be_equal_in_number(particles):
    logits, labels = 5 * torch.randn(8, 8), torch.randint(8, (8,))
    model = observing(dist.Categorical(logits=logits), labels)
    assert term(model, **particles) == expected(logits, labels)


def test_masked_labels_change_nothing(particles):
    logits, labels, mask = 3 * torch.randn(8, 3), torch.randint(3, (8,)), torch.arange(8) % 3 > 0
    spoilt = labels.masked_fill(~mask, -1)
    for model in (
        observing(dist.Categorical(logits=logits), spoilt, mask),
        observing(dist.Categorical(logits=logits).mask(mask), spoilt),
        observing(dist.OneHotCategorical(logits=logits), one_hot(labels, 3) * mask[:, None], mask),
    ):
        assert term(model, **particles) == expected(logits[mask], labels[mask])


def test_per_pixel_labels_with_masks_on_images_and_on_pixels(particles):
    logits, labels = 3 * torch.randn(8, 4, 5, 3), torch.randint(3, (8, 4, 5))
    pixels, whole = torch.rand(8, 4, 5) < 0.7, torch.arange(8) > 1
    model = observing(dist.Categorical(logits=logits).mask(pixels).to_event(2), labels, whole)
    counted = pixels & whole[:, None, None]
    assert term(model, **particles) == expected(logits[counted], labels[counted])


@pytest.mark.parametrize("validation", [True, False])
def test_labels_that_would_broadcast_are_refused(validation, particles):
    model = observing(dist.Categorical(logits=torch.randn(8, 8)), torch.zeros(8, 1).long())
    with pyro.validation_enabled(validation), pytest.raises(ValueError, match=r"\(8, 1\).*8, 8\)"):
        term(model, **particles)


@pytest.mark.parametrize("validation", [True, False])
def test_a_doubled_particle_axis_is_refused(validation):
    def weight():
        return pyro.sample("weight", dist.Normal(torch.zeros(4, 4), 1).to_event(2))

    def model():
        logits = torch.randn(4, 4) @ weight()
        with pyro.plate("data", 4):
            pyro.sample("label", dist.Categorical(logits=logits), obs=torch.arange(4))

    elbo = AvUCElbo(threshold=0.5, num_particles=4, vectorize_particles=True, max_plate_nesting=1)
    with (
        pyro.validation_enabled(validation),
        pytest.raises(ValueError, match=r"\(4,\).*\(4, 4, 4, 4\)"),
    ):
        elbo.loss(model, weight)


def test_several_candidates_are_listed_and_one_can_be_chosen():
    logits, labels = 3 * torch.randn(8, 3), torch.randint(3, (8,))

    def model():
        pyro.sample("coin", dist.Bernoulli(0.5), obs=torch.ones(()))
        observing(dist.Categorical(logits=logits), labels)()

    with pytest.raises(
        ValueError, match=r"'coin' \(Bernoulli\), 'label' \(Categorical\).*obs_site"
    ):
        term(model)
    with pytest.raises(ValueError, match=r"called 'lable'.*'label'"):
        term(model, obs_site="lable")
    assert term(model, obs_site="label") == expected(logits, labels)


def test_a_model_without_labels_lists_what_it_observes():
    with pytest.raises(ValueError, match=r"no observed Categorical.*'label' \(Poisson\)"):
        term(observing(dist.Poisson(1.0), torch.zeros(8)))


def test_labels_out_of_range_are_named():
    with pytest.raises(ValueError, match="found 3"):
        term(observing(dist.Categorical(logits=torch.zeros(8, 3)), torch.full((8,), 3)))
