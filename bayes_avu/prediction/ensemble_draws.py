"""Until its callers have moved."""

from bayes_avu._support.torch_internals import DROPOUTS as DROPOUTS
