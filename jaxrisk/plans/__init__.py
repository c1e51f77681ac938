"""Who trains and who tests: each plan gives every replicate two vectors of row weights."""

from jaxrisk.plans._blocks import BlockBootstrap, Stationary
from jaxrisk.plans._bootstrap import Bootstrap
from jaxrisk.plans._explicit import Explicit
from jaxrisk.plans._folds import KFold, LeaveOneOut
from jaxrisk.plans._plan import Plan, Split
from jaxrisk.plans._random_split import HoldOut, MonteCarlo
from jaxrisk.plans._time_series import TimeSeries
from jaxrisk.plans._weights import Bayesian, Poisson, from_weights

__all__ = [
    "Bayesian",
    "BlockBootstrap",
    "Bootstrap",
    "Explicit",
    "HoldOut",
    "KFold",
    "LeaveOneOut",
    "MonteCarlo",
    "Plan",
    "Poisson",
    "Split",
    "Stationary",
    "TimeSeries",
    "from_weights",
]
