"""Who trains and who tests: each plan gives every replicate two vectors of row weights."""

from jaxrisk.plans._bootstrap import BlockBootstrap, Bootstrap
from jaxrisk.plans._explicit import Explicit
from jaxrisk.plans._folds import KFold, LeaveOneOut
from jaxrisk.plans._plan import Plan, Split
from jaxrisk.plans._random_split import HoldOut, MonteCarlo
from jaxrisk.plans._time_series import TimeSeries

__all__ = [
    "BlockBootstrap",
    "Bootstrap",
    "Explicit",
    "HoldOut",
    "KFold",
    "LeaveOneOut",
    "MonteCarlo",
    "Plan",
    "Split",
    "TimeSeries",
]
