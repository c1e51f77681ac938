"""Statistical warnings, pointed at the user's line."""

import os
import sys
import warnings


class RiskWarning(UserWarning):
    """An estimate was computed, but something about it needs a look."""


def warn(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RiskWarning, stacklevel=level)
