"""The 16 corruptions of the paper's shift study, after Hendrycks and Dietterich (ICLR 2019)."""

from bayes_avu.data.corruptions.catalogue import CORRUPTIONS, LEVELS, corrupt

__all__ = ["CORRUPTIONS", "LEVELS", "corrupt"]
