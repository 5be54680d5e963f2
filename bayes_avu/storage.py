"""The saved-model format: one safetensors file, with no pickle."""

import copy
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.inference.base import Classifier
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.models.builders import Architecture, build_network
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.temperature import Calibration

MODEL_FORMAT = ("model", 1)

_RECORDS = {"calibration": Calibration, "deferral": DeferralRule, "preprocessing": Preprocessing}
_POSTERIOR_SETTINGS = ("dataset_size", "prior_scale", "moped_delta", "kl_weight")


def _posterior_tensors(bnn: BayesianClassifier) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for index, name in enumerate(bnn.bayesian_names):
        tensors[f"raw_scale/{name}"] = bnn.raw_scales[index]
        if (prior_mean := getattr(bnn.prior_means, str(index))) is not None:
            tensors[f"prior_mean/{name}"] = prior_mean
    return tensors


def _architecture(net: nn.Module) -> dict[str, Any] | None:
    architecture = getattr(net, "architecture", None)
    return asdict(architecture) if isinstance(architecture, Architecture) else None


def save(
    path: str | Path,
    bnn: nn.Module,
    *,
    calibration: Calibration | None = None,
    deferral: DeferralRule | None = None,
    class_names: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    include_reference: bool = True,
) -> None:
    """Write a model. A failed write leaves an earlier file at `path` whole.

    Args:
        path: Usually ends in `.safetensors`.
        bnn: A `BayesianClassifier`, an `Ensemble` or an ordinary network.
        calibration: By default, the model's own attribute. So too for the next three.
        deferral: A rule fitted on calibrated predictions.
        class_names: One for each logit.
        preprocessing: How images become inputs.
        include_reference: The reference inputs for BatchNorm are **training examples**. Leave them
            out if those are private, and call `set_reference` after loading.
    """
    model = bnn if isinstance(bnn, Classifier) else Ensemble([bnn])
    header: dict[str, Any] = {}
    given = {"calibration": calibration, "deferral": deferral, "preprocessing": preprocessing}
    for name, record in given.items():
        record = record or getattr(model, name)
        header[name] = None if record is None else asdict(record)
    names = model.class_names if class_names is None else class_names
    header["class_names"] = None if names is None else [str(name) for name in names]

    if isinstance(model, BayesianClassifier):
        nets, tensors = [model.net], _posterior_tensors(model)
        settings = {name: getattr(model, name) for name in _POSTERIOR_SETTINGS}
        header["posterior"] = settings | {"names": model.bayesian_names}
        if include_reference and model.reference.inputs is not None:
            tensors["reference"] = model.reference.inputs
            header["reference_fixed"] = model.reference.fixed
    else:
        assert isinstance(model, Ensemble)
        nets, tensors = list(model.members), {}
        header["dropout"] = model.dropout
    header["architectures"] = [_architecture(net) for net in nets]
    known = header["architectures"][0]
    if names is not None and known and len(names) != known["num_classes"]:
        raise ValueError(f"{len(names)} class names for {known['num_classes']} classes")
    for index, net in enumerate(nets):
        tensors |= {f"net{index}/{name}": tensor for name, tensor in net.state_dict().items()}
    write_tensors(Path(path), *MODEL_FORMAT, tensors, header)


def _network(
    path: Path, state: dict[str, Tensor], architecture: dict | None, given: nn.Module | None
) -> nn.Module:
    if given is not None:
        net = copy.deepcopy(given)
    elif architecture is None:
        raise ValueError(f"{path} holds a network of your own; call load(path, net=YourNetwork())")
    else:
        with torch.random.fork_rng([]):
            net = build_network(Architecture(**architecture))
    if len(dtypes := {t.dtype for t in state.values() if t.is_floating_point()}) == 1:
        net.to(dtypes.pop())
    try:
        net.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(
            f"{path} does not fit the network; pass the one it was saved from as net=. {error}"
        ) from error
    return net


def load(path: str | Path, *, net: nn.Module | None = None) -> Classifier:
    """Read a model that `save` wrote. It is on the CPU, or where `net` is.

    Args:
        path: The file.
        net: A network of the saved kind, with any weights; it is copied. Not needed for those of
            `bayes_avu.models`.

    Returns:
        A `BayesianClassifier`, or an `Ensemble` for ordinary networks, with the attributes
        `calibration`, `deferral`, `class_names` and `preprocessing` as saved.
    """
    path = Path(path)
    tensors, header = read_tensors(path, *MODEL_FORMAT)
    nets = []
    for index, architecture in enumerate(header["architectures"]):
        prefix = f"net{index}/"
        state = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
        nets.append(_network(path, state, architecture, net))

    model: Classifier
    if posterior := header.get("posterior"):
        settings = {name: posterior[name] for name in _POSTERIOR_SETTINGS}
        model = BayesianClassifier(nets[0], select=set(posterior["names"]).__contains__, **settings)
        for name, tensor in _posterior_tensors(model).items():
            tensor.detach().copy_(tensors[name])
        model.reference.inputs = tensors.get("reference")
        model.reference.fixed = header.get("reference_fixed", False)
    else:
        model = Ensemble(nets, dropout=header["dropout"])
    model.class_names = header["class_names"]
    for name, record in _RECORDS.items():
        setattr(model, name, None if header[name] is None else record(**header[name]))
    return model
