"""Until its callers have moved."""

from bayes_avu.networks.batchnorm import reference_size as reference_size
