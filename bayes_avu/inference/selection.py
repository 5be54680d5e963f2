"""Until its callers have moved."""

from bayes_avu.inference.priors import Selection as Selection
from bayes_avu.inference.priors import select_names as select_names
