"""The 16 corruptions of the paper's shift study, after Hendrycks and Dietterich (ICLR 2019)."""

from bayes_avu.data.corruptions.catalogue import corrupt
from bayes_avu.data.names import CORRUPTIONS, LEVELS

__all__ = ["CORRUPTIONS", "LEVELS", "corrupt"]
