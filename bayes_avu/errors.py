"""The package's own errors and warnings. Other bad input raises a plain `ValueError`."""

import warnings


class NonFiniteError(ValueError):
    """Numbers that must be finite are NaN or infinite."""


class UnreadableImageError(ValueError):
    """An image file is damaged, of an unknown format, or too large."""


class SkippedImageWarning(UserWarning):
    """An image was left out."""


class SharedStatisticsWarning(UserWarning):
    """There are no reference inputs, so all draws share BatchNorm's running statistics."""


class TemperatureBoundWarning(UserWarning):
    """The best temperature lay at an end of the range that was searched."""


class DeferralWarning(UserWarning):
    """The risk that was asked for could not be certified."""


class CalibrationWarning(UserWarning):
    """A method's calibration or deferral rule is not what was asked for."""


class PosteriorWarning(UserWarning):
    """The posterior is so narrow that its draws are in effect one network."""


class DriftWarning(UserWarning):
    """The inputs no longer look like the validation data, so the risk guarantee is void."""


class DataWarning(UserWarning):
    """The images can be used, but something about them will spoil the results."""


class UnsupportedNetworkError(ValueError):
    """The network does something that would make a result silently wrong."""


def warn(message: str | Warning, kind: type[Warning] = UserWarning) -> None:
    """As `warnings.warn`, at the line that called the function which warns."""
    warnings.warn(message, kind, stacklevel=3)
