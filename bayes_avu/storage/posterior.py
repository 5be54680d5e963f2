"""The posterior in a model file, beside its means, which are the network's weights."""

import torch
from torch import Tensor, nn

from bayes_avu._support.tensor_files import Stored
from bayes_avu.inference.classifier import BayesianClassifier

_SETTINGS = ("dataset_size", "prior_scale", "moped_delta", "kl_weight")


def _posterior_tensors(bnn: BayesianClassifier) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for index, name in enumerate(bnn.bayesian_names):
        tensors[f"raw_scale/{name}"] = bnn.raw_scales[index]
        if (prior_mean := getattr(bnn.prior_means, str(index))) is not None:
            tensors[f"prior_mean/{name}"] = prior_mean
        if (prior_raw_scale := getattr(bnn.prior_raw_scales, str(index))) is not None:
            tensors[f"prior_raw_scale/{name}"] = prior_raw_scale
    return tensors


def store_posterior(stored: Stored, bnn: BayesianClassifier) -> None:
    stored.tensors.update(_posterior_tensors(bnn))
    settings = {name: getattr(bnn, name) for name in _SETTINGS}
    stored.header["posterior"] = settings | {"names": bnn.bayesian_names}
    stored.header["frozen_batch_norms"] = list(bnn.frozen_batch_norms)


def restore_posterior(stored: Stored, net: nn.Module) -> BayesianClassifier:
    posterior = stored.header["posterior"]
    settings = {name: posterior[name] for name in _SETTINGS}
    bnn = BayesianClassifier(net, select=set(posterior["names"]).__contains__, **settings)
    for index, name in enumerate(bnn.bayesian_names):
        if f"prior_raw_scale/{name}" in stored.tensors:
            for part in (bnn.prior_means, bnn.prior_raw_scales):
                setattr(part, str(index), torch.empty_like(bnn.raw_scales[index]))
    bnn.frozen_batch_norms = stored.header.get("frozen_batch_norms", bnn.frozen_batch_norms)
    for name, tensor in _posterior_tensors(bnn).items():
        tensor.detach().copy_(stored.tensors[name])
    return bnn
