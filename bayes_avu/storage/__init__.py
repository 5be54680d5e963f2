"""The model file: one safetensors file, with no pickle, that holds all that deciding needs."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from bayes_avu._support.tensor_files import Stored, read_tensors, write_tensors
from bayes_avu.core.choices import Sampling
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.deploy.classifier import (
    BayesianModel,
    Ensemble,
    FittedModel,
    with_noise,
)
from bayes_avu.errors import warn
from bayes_avu.inference.priors import Prior
from bayes_avu.networks.copies import copy_network, in_training_mode, merges_weights
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.posthoc.policy import Policy
from bayes_avu.posthoc.temperature import Calibration
from bayes_avu.prediction.features import ClassMoments
from bayes_avu.prediction.latents import GivenSamples
from bayes_avu.storage.networks import restore_networks, store_networks
from bayes_avu.storage.posterior import (
    restore_posterior,
    restore_reference,
    store_posterior,
    store_reference,
)

MODEL_FORMAT = ("model", 4)


def save(
    path: str | Path,
    bnn: nn.Module,
    *,
    calibration: Calibration | None = None,
    deferral: DeferralRule | None = None,
    class_names: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    novelty: Novelty | None = None,
    include_reference: bool = True,
    guide: Callable | None = None,
    samples: GivenSamples | None = None,
    num_samples: int | None = None,
) -> None:
    """Write a model. A failed write leaves an earlier file at `path` whole.

    Args:
        path: Usually ends in `.safetensors`.
        bnn: A `BayesianClassifier` or `BayesianRegressor`, an `Ensemble` or an ordinary network.
        calibration: By default, the model's own attribute. So too for the next four.
        deferral: A rule fitted on calibrated predictions.
        class_names: One for each logit.
        preprocessing: How images become inputs.
        novelty: From `fit_novelty`.
        include_reference: The reference inputs for BatchNorm are **training examples**. The file
            holds the statistics of the model's own draws either way, so it needs them only to make
            more draws, or others. Leave them out if they are private.
        guide: Store this guide's draws in place of `bnn`'s own posterior, as `bnn.with_draws` makes
            them. The guide itself is never stored.
        samples: The same for an `MCMC`, or a dict of its samples.
        num_samples: How many of those draws to store.
    """
    if guide is not None and guide == getattr(bnn, "guide", None):
        guide = num_samples = None
    if guide is not None or samples is not None or num_samples is not None:
        fits = {"calibration": calibration, "deferral": deferral, "novelty": novelty}
        bnn = _with_draws(bnn, fits, guide=guide, samples=samples, num_samples=num_samples)
    model = bnn if isinstance(bnn, FittedModel) else Ensemble([bnn])
    names = model.class_names if class_names is None else class_names
    preprocessing = preprocessing or model.preprocessing
    header = {
        "class_names": None if names is None else [str(name) for name in names],
        "preprocessing": None if preprocessing is None else asdict(preprocessing),
        "sampling": asdict(model.sampling),
        "run": model.run_id,
    }
    stored = Stored({}, header)
    policy = Policy(calibration or model.calibration, deferral or model.deferral, model.candidates)
    _store_fits(stored, model, policy, novelty or model.novelty)
    if isinstance(model, BayesianModel):
        _store_unmerged(stored, [model.net])
        model.warn_if_only_another_guide_was_trained()
        store_posterior(stored, model)
        store_reference(stored, model, include_reference)
    else:
        assert isinstance(model, Ensemble)
        _store_unmerged(stored, list(model.members))
        stored.header["dropout"] = model.dropout
    write_tensors(Path(path), MODEL_FORMAT, *stored)


def _with_draws(bnn: nn.Module, fits: dict[str, Any], **source: Any) -> BayesianModel:
    if not isinstance(bnn, BayesianModel):
        raise ValueError("guide= and samples= can be saved only with a BayesianClassifier")
    if dropped := [name for name, fit in fits.items() if not fit and getattr(bnn, name)]:
        warn(
            f"bnn.{dropped[0]} belongs to bnn's own posterior, and is not saved with other draws. "
            f"If it was fitted to these, pass it as {dropped[0]}="
        )
    return bnn.with_draws(**source)


def _store_unmerged(stored: Stored, nets: list[nn.Module]) -> None:
    """A state dict does not say whether evaluation mode has merged an adapter into its layer."""
    stored.header["unmerged"] = merging = any(map(merges_weights, nets))
    store_networks(stored, list(map(in_training_mode, nets)) if merging else nets)


def load(path: str | Path, *, net: nn.Module | None = None, prior: Prior | None = None) -> Any:
    """Read a model that `save` wrote. It is on the CPU, or where `net` is.

    Args:
        path: The file, or the folder of the run that made it.
        net: A network of the saved kind, with any weights; it is copied. Not needed for those of
            `bayes_avu.models`.
        prior: The saved classifier's `prior=`, if that has a class of your own.

    Returns:
        A `BayesianClassifier` or `BayesianRegressor`, or an `Ensemble` for ordinary networks, with
        all that `decide` needs: preprocessing, sampling, novelty, calibration, rule, class names.
    """
    path = Path(path).expanduser()
    path = path / "model.safetensors" if (path / "run.json").is_file() else path
    stored = read_tensors(path, MODEL_FORMAT)
    if net is not None and stored.header.get("unmerged"):
        (net := copy_network(net)).train()
    if net is not None and stored.header.get("task") == {"heteroscedastic": False}:
        net = with_noise(net, len(stored.tensors["net0/log_noise"]))
    header = stored.header
    nets = restore_networks(path, stored, net)
    model: FittedModel
    if header.get("posterior"):
        model = restore_posterior(path, stored, nets[0], prior)
        restore_reference(path, stored, model)
    else:
        model = Ensemble(nets, dropout=header["dropout"])
    model.class_names = header["class_names"]
    model.run_id = header.get("run")
    if header["preprocessing"]:
        model.preprocessing = Preprocessing(**header["preprocessing"])
    model.sampling = Sampling(**header["sampling"])
    _restore_fits(stored, model)
    return model


def _store_fits(
    stored: Stored, model: FittedModel, policy: Policy, novelty: Novelty | None
) -> None:
    stored.header.update(asdict(policy))
    if novelty is not None:
        stored.header["novelty"] = novelty.watched
        stored.put("novelty", novelty.tensors())
    if model.validation is not None:
        outcomes = model.validation.outcomes
        stored.header["validation"] = [outcomes.num_draws, outcomes.num_classes]
        stored.put("validation", outcomes.tensors())
    if model.class_moments is not None:
        stored.header["class_moments"] = list(model.class_moments.layers)
        stored.put("class_moments", model.class_moments.layers)


def _restore_fits(stored: Stored, model: FittedModel) -> None:
    header = stored.header
    model.policy = Policy.from_dict(header)
    if watched := header.get("novelty"):
        model.novelty = Novelty.from_tensors(watched, stored.under("novelty"))
    if sizes := header.get("validation"):
        model.validation = Outcomes(sizes[0], sizes[1], **stored.under("validation"))
    if order := header.get("class_moments"):
        moments = stored.under("class_moments")
        model.class_moments = ClassMoments({name: moments[name] for name in order})
