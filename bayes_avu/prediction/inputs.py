"""Until its callers have moved."""

from bayes_avu.prediction.predictive import Data as Data
from bayes_avu.prediction.predictive import batches as batches
