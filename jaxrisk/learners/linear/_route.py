"""The one place that picks how a linear learner's replicates are solved, from the shapes, the penalty and the steps."""

from typing import Literal

from jaxrisk._numerics.blocks import are_many
from jaxrisk._numerics.gram import has_table
from jaxrisk.learners.linear._features import is_wide
from jaxrisk.learners.linear._regression import Regression

Route = Literal[
    "plain",  # Each replicate from scratch.
    # In the basis of the fit on all rows, by this method:
    "closed form",
    "newton",
    "conjugate",
    "secant",
    # Newton's method on a replicate's own normal equations, which come from:
    "shared gram",
    "own columns",
    "dual",
    # An L1 penalty:
    "active set",
    "proximal",
]

# So many unknowns make a Hessian cheaper than the further steps that do without one:
_NEWTON_UNKNOWNS = 16
_CLOSED_FORM_UNKNOWNS = 64  # for a quadratic loss, which needs but one,
_CLOSED_FORM_ON_MANY_ROWS = 16  # and on many rows, whose replicates lie a step or two from the fit on all.
_COUPLED_UNKNOWNS = 128  # With more, a coupled Hessian for each step costs more than the plain fit.
_SHARED_COLUMNS = 256  # With more, their table of products costs more than a replicate's own.
_ACTIVE_FEATURES = 128  # Up to so many, bringing them in one by one is quicker than proximal steps.


def _sparse(regression: Regression) -> Route:
    family, penalty, sample = regression
    if family.is_coupled or (family.outputs > 1 and not family.is_quadratic):
        return "proximal"
    has_few = sample.source.shape[1] <= _ACTIVE_FEATURES
    has_small_gram = family.is_quadratic and (penalty.l2 is None or not is_wide(sample))
    return "active set" if has_few or has_small_gram else "proximal"


def _whitened(regression: Regression) -> Route:
    family, _, sample = regression
    rows, features = sample.source.shape
    size = min(features, rows) + 1
    unknowns = size * (1 if family.is_quadratic else regression.unknown_rows)
    in_blocks = are_many(rows) and family.is_by_rows
    if family.is_quadratic:
        if size <= (_CLOSED_FORM_ON_MANY_ROWS if in_blocks else _CLOSED_FORM_UNKNOWNS) or size >= rows // 8:
            return "closed form"
    elif unknowns <= _NEWTON_UNKNOWNS and not in_blocks:
        return "newton"
    # BFGS keeps a matrix of the unknowns, which must be small beside the rows.
    return "secant" if in_blocks and (size * regression.unknown_rows) ** 2 < 32 * rows else "conjugate"


def route(regression: Regression, can_share: bool) -> Route:
    """Replicates cannot share if a step before has given each features of its own."""
    family, penalty, sample = regression
    rows, features = sample.source.shape
    if penalty.l1 is not None:
        return _sparse(regression)
    # Shuffled survival times would also put the rows in another order.
    can_share &= family.is_by_rows or not sample.outer.shuffles_y
    is_mapped = can_share and sample.feature_map is not None
    if is_wide(sample) and not is_mapped and not family.is_coupled and penalty.l2.ndim == 0:
        return "dual"
    is_small = regression.unknown_rows * features <= _COUPLED_UNKNOWNS or regression.unknown_rows == 1
    takes_newton = not family.is_coupled or (is_small and not is_wide(sample))
    if is_mapped or not can_share or sample.outer.shuffles_y:
        shares_gram = is_mapped or (can_share and features <= min(_SHARED_COLUMNS, rows))
        return "plain" if not takes_newton else "shared gram" if shares_gram else "own columns"
    if is_wide(sample):
        return _whitened(regression) if sample.scaling is None else "plain"
    if sample.outer.is_short and takes_newton and features <= _CLOSED_FORM_UNKNOWNS and has_table(rows, features + 1):
        return "shared gram"
    return _whitened(regression)
