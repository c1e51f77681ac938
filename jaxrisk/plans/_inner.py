"""Plans inside a learner, which keep to the structure that the outer plan gave the rows."""

from jaxrisk._pytree import replace
from jaxrisk.data._labels import Ids
from jaxrisk.plans._folds import KFold
from jaxrisk.plans._plan import Plan, checked_plan
from jaxrisk.plans._random_split import HoldOut
from jaxrisk.plans._time_series import TimeSeries
from jaxrisk.plans._units import runs


def as_default(plan: KFold | HoldOut) -> Plan:
    """`plan` as one that the user did not choose, and that may therefore give way to time order."""
    return replace(plan, _is_default=True)


def inner_plan(plan: Plan, n: int, groups: Ids, gap: int | None, periods: bool) -> Plan:
    """`plan` under an outer one with these `groups`, and with this `gap` if it follows time.

    The groups may be `periods`, which count through time. Otherwise the rows are then in time order.
    """
    if gap is not None and plan._is_default:
        # A hold-out of a fifth becomes the last of four folds, which tests the latest fifth.
        plan = TimeSeries(plan.folds if isinstance(plan, KFold) else (plan._parts or 0) - 1, gap)
    if gap is not None and groups is not None and isinstance(plan, TimeSeries):
        return replace(plan, groups=groups if periods else runs(groups))
    if checked_plan(plan, n).groups is not None or groups is None:
        return plan
    if not plan._takes_groups:
        raise ValueError(f"{type(plan).__name__} cannot keep the outer plan's groups together. Use KFold.")
    return replace(plan, groups=groups)
