"""Every reason to distrust a result: one table, which feeds errors, warnings, printed notes and HTML alike."""

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._pytree import Tree, is_traced


class _Trouble(NamedTuple):
    """A flag that a fit may put in its info."""

    healthy: bool  # What is assumed of a fit that does not say.
    what: str
    advice: str
    severity: Literal["warning", "error"] = "warning"


_TROUBLES = {
    "converged": _Trouble(True, "did not converge", "Standardise the features, or use a stronger penalty."),
    "diverged": _Trouble(False, "diverged in training", "Lower the learning rate."),
    "separated": _Trouble(
        False,
        "met separated classes or a category without events, which leave some coefficient without a finite best value",
        "Use a penalty, or merge rare categories.",
    ),
    "imprecise": _Trouble(
        False,
        "needed more digits than the floating type has",
        "Standardise the features, use a stronger penalty, or turn on x64.",
    ),
    "not_finite": _Trouble(
        False,
        "could not start, since the objective or its gradient is not finite at the parameters that init gives",
        "Look at what init returns, and at loss, objective and penalty: a log or a root of 0 is the usual cause.",
    ),
    "not_convex": _Trouble(
        False,
        "met an objective that is not convex, though convex=True says so",
        "Leave convex=False, or the test rows would choose each replicate's minimum.",
        "error",
    ),
}
HEALTHY = {name: trouble.healthy for name, trouble in _TROUBLES.items()}


class RiskWarning(UserWarning):
    """An estimate was computed, but something about it needs a look.

    Every warning of the library has this class, and most also stand as a note under the printed result. Under `jit`,
    `vmap` or `grad` nothing can warn.
    """


class Diagnostic(NamedTuple):
    """If `test(r)` finds something in a concrete result `r`, the sentence is filled in with `r` and `found`."""

    test: Callable[[Any], Any]
    sentence: str
    severity: Literal["note", "warning", "error"] = "warning"


def flag(info: Mapping[str, Any], name: str) -> Any:
    return info.get(name, HEALTHY[name])


def flags(info: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a fit reported."""
    return {name: info[name] for name in HEALTHY if name in info}


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The info of two parts of one fit. A flag is healthy only if it is in both."""
    both = [name for name in flags(first) if name in second]
    worst = {name: first[name] & second[name] if HEALTHY[name] else first[name] | second[name] for name in both}
    return {**first, **second, **worst}


def entries(tree: Tree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def _troubled(info: Mapping[str, Any], name: str) -> np.ndarray:
    return np.asarray(flag(info, name)) != HEALTHY[name]


def _of_troubles(subject: str, test: Callable[..., Any], sentence: str) -> dict[str, "Diagnostic"]:
    """A kind for each flag. `test(r, name)` looks for it, and the sentence has a place for `what` went wrong."""
    return {
        f"{subject}_{name}": Diagnostic(
            partial(test, name=name), f"{sentence.replace('{what}', what)} {advice}", severity
        )
        for name, (_, what, advice, severity) in _TROUBLES.items()
    }


def troubles(subject: str) -> tuple[str, ...]:
    """The kinds that look at the flags of a "fit", a "result" itself, its "replicates" and so on."""
    return tuple(f"{subject}_{name}" for name in _TROUBLES)


def _nothing_tested(r: Any) -> bool:
    return bool(np.isnan(np.asarray(r.replicates.test)).all())


def _finite(value: Tree) -> bool:
    return bool(np.isfinite(entries(value)).all())


def _doubted(r: Any, kind: str) -> bool:
    return bool((getattr(r, "_doubts", None) or {}).get(kind, False))


def listed(values: Iterable[Any]) -> str:
    """The first few, for a message."""
    shown = list(map(repr, values))
    return ", ".join(shown[:5]) + (", ..." if len(shown) > 5 else "")


def _candidates(r: Any, marks: ArrayLike) -> str:
    """Those with any mark. Candidates lie along the first axis."""
    marks = np.asarray(marks)
    hit = [r._names[place] for place in np.flatnonzero(marks.any(axis=tuple(range(1, marks.ndim))))]
    return f"{len(hit)} of {len(r._names)} candidates: {listed(hit)}" if hit else ""


_SKIPPED = (
    "{found} of {r.used} replicates were skipped: the score is undefined on their rows (one class?). "
    "Use strata= or larger test sets."
)
_NO_WIDTH = "so the interval has no width. It shows nothing about the error."

DIAGNOSTICS: dict[str, Diagnostic] = {
    # One fit, given its info.
    **_of_troubles("fit", _troubled, "The fit {what}."),
    # A result with `_flags` of its own, and a `_flagged` that says whose they are.
    **_of_troubles("result", lambda r, name: _troubled(r._flags or {}, name), "{r._flagged} {what}."),
    # The replicates of a learner.
    "always_undefined": Diagnostic(
        lambda r: int(r.undefined) and _nothing_tested(r),
        "The score is undefined on every test set: each holds one row, or one class. "
        "Use fewer folds or strata=, or a loss for each row.",
        "error",
    ),
    "failed": Diagnostic(
        lambda r: int(r.failed),
        "{found} of {r.used} replicates gave a loss that is not finite. Look for too few training rows, a learning "
        'rate too high, or labels outside 0..classes-1; on_failure="drop" leaves them out.',
    ),
    "undefined": Diagnostic(lambda r: int(r.undefined), _SKIPPED),
    "often_undefined": Diagnostic(lambda r: 100 * int(r.undefined) >= int(r.used) and int(r.undefined), _SKIPPED),
    **_of_troubles(
        "replicates",
        lambda r, name: int(np.ravel(_troubled(r.replicates.info, name))[: int(r.used)].sum()),
        "{found} of {r.used} replicates {what}.",
    ),
    "failed_candidates": Diagnostic(
        lambda r: np.count_nonzero(r.replicates.info.get("failed_candidates", 0)),
        "{found} of {r.used} replicates chose among candidates of which some had no finite risk.",
    ),
    "nothing_tested": Diagnostic(
        lambda r: not int(r.failed) + int(r.undefined) and _nothing_tested(r),
        "No replicate has a test row of positive weight, so there is no estimate. Check the plan.",
    ),
    "echoes_training": Diagnostic(
        lambda r: np.any(r._echoes_training),
        "Leave-one-out merely repeats the training error: no prediction reacts to one row, so it cannot show "
        "overfitting. Try KFold.",
        "note",
    ),
    # The bootstrap estimates of risk.
    "model_failed": Diagnostic(
        lambda r: (
            not r.failed and 2 * int(r.undefined) <= int(r.used) and not (_finite(r.apparent) or _finite(r.corrected))
        ),
        "The fit on all rows has a loss that is not finite.",
    ),
    "never_tested": Diagnostic(
        lambda r: int(r.never_tested),
        "{found} rows were never out of bag and are skipped. Use more replicates.",
        "note",
    ),
    # Intervals for a risk.
    "risk_not_finite": Diagnostic(
        lambda r: not _finite(r.risk) and not any(_doubted(r, kind) for kind in METER_CHECKS),
        "The risk is not finite. Look for predictions that are not, labels outside 0..classes-1, or a score that is "
        "undefined on these rows (one class?).",
    ),
    "few_rows": Diagnostic(
        lambda r: _finite(r.risk) and not _finite(r.standard_error),
        "There are too few rows or groups (of some class, for a score) for a standard error.",
    ),
    "constant_rows": Diagnostic(
        lambda r: not np.any(r.standard_error) and not np.ptp(r.interval(), axis=0).any(),
        "The result does not vary from row to row, so the interval has no width. Use more rows.",
        "note",
    ),
    "constant_losses": Diagnostic(
        lambda r: np.all(entries(r.high) - entries(r.low) <= 4e-6 * abs(entries(r.estimate))),
        f"The test losses do not vary, {_NO_WIDTH}",
    ),
    "heavy_tails": Diagnostic(
        lambda r: r._shape and float(entries(r._shape.heaviest).max()),
        "The losses have heavy tails: one row or group holds {found:.0%} of their sum. The interval allows for their "
        "skew, but may still end too low. Look at that row, or use a loss that grows more slowly.",
    ),
    "few_test_sets": Diagnostic(
        lambda r: not r.failed and not _finite(r.standard_error),
        "Too few test sets have a value for an interval. Use strata=, or more rows of positive weight.",
    ),
    "few_pairs": Diagnostic(
        lambda r: not _finite(r.p_value) and not int(r.a.failed) + int(r.b.failed),
        "Too few test sets have a value for a comparison. Use strata=, or a loss for each row.",
    ),
    "measures_undefined": Diagnostic(
        lambda r: ", ".join(
            f"{name} in {int(measure._risk.undefined):,}"
            for name, measure in r.items()
            if 100 * int(measure._risk.undefined) >= int(r.used)
        ),
        "Of {r.used} samples, those in which a measure is undefined are left out of it: {found}. A score of classes "
        "needs each class in and out of the bag, and a calibration slope needs classes that are not separated.",
    ),
    # A meter.
    "meter_empty": Diagnostic(
        partial(_doubted, kind="meter_empty"),
        "The Meter has seen no row of positive weight. update gives a new one: write meter = meter.update(...).",
        "error",
    ),
    "meter_unclear": Diagnostic(
        partial(_doubted, kind="meter_unclear"),
        "It is unclear whether the predictions are probabilities or logits, or their batches disagree. Make the Meter "
        'with kind="probabilities", kind="logits", or kind="values" for scores that are neither.',
        "error",
    ),
    "meter_coarse": Diagnostic(
        partial(_doubted, kind="meter_coarse"),
        "The Meter's histograms cannot tell these scores apart, so the result is NaN. Their log odds vary too little "
        "beside their distance from 0. Subtract their usual value from the logits, or use assess.",
    ),
    "meter_offset": Diagnostic(
        partial(_doubted, kind="meter_offset"),
        "The targets vary too little beside their distance from 0 for Meters that were added up, so r2 is NaN. "
        "Subtract an offset from the targets and the predictions, or use merge.",
    ),
    "levels_unseen": Diagnostic(
        str,
        "The model has not seen the levels of {found}, so it predicts those rows as if they had none. If the cohorts "
        "only name their levels differently, recode them.",
    ),
    # A bound, given the extremes of the losses and their maximum.
    "units_unequal": Diagnostic(
        lambda r: np.isnan(r[0]).any(),
        "The bound needs finite losses, and rows or groups of equal weight. Use .interval().",
        "error",
    ),
    "loss_unbounded": Diagnostic(
        lambda r: np.isinf(r[1]).any(), "This loss has no upper limit of its own. Pass one as maximum=.", "error"
    ),
    "loss_out_of_bounds": Diagnostic(
        lambda r: np.min(r[0]) < 0 or np.max(r[0]) > np.min(r[1]),
        "The bound needs losses from 0 to {r[1]}, but their extremes are {r[0]}.",
        "error",
    ),
    # Tests, importance and conformal prediction.
    "nothing_permuted": Diagnostic(
        lambda r: np.all(np.asarray(r.null) == np.asarray(r.risk)),
        "Every permutation gives the same risk, so the test shows nothing.",
        "note",
    ),
    "permuted_within": Diagnostic(
        lambda r: r._between is not None and not r._between,
        "Labels vary within some group, so they were moved within their groups. The test ignores how groups differ.",
        "note",
    ),
    "columns_failed": Diagnostic(
        lambda r: (
            np.isfinite(r.risk) and listed(name for name, value in r.importance.items() if not np.isfinite(value))
        ),
        "Without {found}, some replicates gave no finite loss.",
    ),
    "rows_one_sided": Diagnostic(
        lambda r: not int(r.failed) and int(r._one_sided),
        "{found} rows were in every training set or in none, so they have no value. Use more replicates.",
    ),
    "values_are_noise": Diagnostic(
        lambda r: np.var(np.asarray(r.value)) < 2 * np.mean(np.square(r.value_error)),
        "The values differ by little more than their standard errors, so their order is mostly noise. Use more "
        "replicates, pass trusted rows as at=, or read memorization.",
    ),
    "errors_not_finite": Diagnostic(
        lambda r: not np.isfinite(np.asarray(r.errors)[np.asarray(r._mass) > 0]).all(),
        "Some held-out predictions are not finite, so intervals are NaN and sets hold every class.",
    ),
    "level_unreachable": Diagnostic(
        lambda share: share > 1,
        "Too few rows or groups were held out for this level, so intervals are infinite and sets hold every class.",
    ),
    # Statistics and integrals.
    "estimate_failed": Diagnostic(lambda r: not _finite(r.estimate), "The statistic is not finite on the data itself."),
    "statistic_failed": Diagnostic(
        lambda r: _finite(r.estimate) and int(r.failed),
        "{found} of {r.used} replicates gave a statistic that is not finite. Look for samples that lack a class "
        '(use strata) or hold one value; on_failure="drop" leaves them out.',
    ),
    "constant_statistic": Diagnostic(
        lambda r: 0 in entries(r.standard_error), f"Every replicate gives the same value, {_NO_WIDTH}"
    ),
    "bca_undefined": Diagnostic(
        lambda r: np.any(np.isnan(entries(r.low)) & ~np.isnan(entries(r.standard_error))),
        "BCa is undefined: all replicates lie on one side of the estimate, or the statistic is not finite with a "
        'row deleted. Try method="percentile".',
    ),
    "studentized_undefined": Diagnostic(
        lambda r: not _finite((r.low, r.high)) and _finite(r.standard_error),
        "The studentized interval has no finite limit: in many replicates no row has any influence, as with a median "
        'of ties. Try method="percentile".',
    ),
    "bca_at_bound": Diagnostic(
        lambda r: entries(r.at_bound).any(),
        "Many replicates equal the estimate and none lies beyond it, as at a bound of the statistic. BCa cannot "
        "measure a bias there, and no bootstrap interval is reliable.",
    ),
    "limit_extreme": Diagnostic(
        lambda r: entries(r.extreme).any(),
        "A limit rests on the most extreme replicate, so the interval may be too short. Use more replicates; if that "
        "does not help, the statistic is too skewed for so few rows.",
    ),
    "draws_failed": Diagnostic(
        lambda r: int(r.failed),
        "{found} of {r.used} draws gave a value that is not finite. Look for a pole or overflow.",
    ),
    "constant_draws": Diagnostic(
        lambda r: 0 in entries(r.standard_error),
        "Every draw gave the same value. If f can vary, the error of 0 is false: use more draws.",
        "note",
    ),
    # Selection.
    "candidates_failed": Diagnostic(
        lambda r: _candidates(r, r._found.failed),
        "Replicates gave a loss that is not finite (too few training rows? a learning rate too high?) for {found}.",
    ),
    "candidates_without_risk": Diagnostic(
        lambda r: _candidates(r, ~np.isfinite(np.asarray(r._found.risk))),
        "There is no finite risk, and so no chance to win, for {found}.",
    ),
    "candidates_undefined": Diagnostic(
        lambda r: _candidates(r, r._found.undefined),
        "Replicates where the score is undefined (one class? use strata=) were skipped for {found}.",
    ),
    **_of_troubles(
        "candidates",
        lambda r, name: _candidates(r, _troubled(r._found.replicates.info, name)),
        "For {found}, replicates {what}.",
    ),
    "no_candidate": Diagnostic(
        lambda r: not np.isfinite(np.asarray(r._found.risk)).any() and " ".join(sentences(r, CANDIDATE_CHECKS)),
        "No candidate can be chosen. {found}",
        "error",
    ),
    "uncorrected": Diagnostic(
        lambda r: math.isnan(r.risk),
        "Too few rows or groups were tested to correct for the selection. Use plans.KFold.",
    ),
    **_of_troubles("winner", _troubled, "The winner's fit on all rows {what}."),
    **_of_troubles(
        "criteria", lambda r, name: _candidates(r, _troubled(r._flags, name)), "For {found}, the fit {what}."
    ),
    "no_likelihood": Diagnostic(
        lambda r: _candidates(r, ~np.isfinite(np.asarray(r._columns["aic"]))),
        "There is no finite likelihood (a perfect fit?), and so no weight, for {found}.",
    ),
    "descent_failed": Diagnostic(
        lambda r: int(r.failed) and len(r.history) - int(r.failed) + 1,
        "The risk or its gradient was not finite at step {found}, so the descent stopped at the last finite one. "
        "Lower the learning rate, and keep penalties positive with jnp.exp.",
    ),
    "descent_flat": Diagnostic(
        lambda r: r._flat,
        "The gradient was exactly 0 at every step: the risk does not depend smoothly on the parameters.",
    ),
    # Host estimators.
    "estimator_failed": Diagnostic(len, "{found} fits raised an exception and were left out. First, {r[0]}"),
    # Runs.
    "tolerance_missed": Diagnostic(
        lambda r: r.tolerance is not None and not (entries(r.error).max() < r.tolerance and entries(r.error).any()),
        "All {r.used} {r.unit} did not reach tolerance={r.tolerance}.",
    ),
}

REPLICATE_CHECKS = (
    *("always_undefined", "failed", "undefined"),
    *(*troubles("replicates"), "failed_candidates", "nothing_tested"),
)
# For methods that draw many small test sets of their own, of which the odd one lacks a class.
SPLIT_CHECKS = tuple("often_undefined" if kind == "undefined" else kind for kind in REPLICATE_CHECKS)
METER_CHECKS: tuple[str, ...] = tuple(kind for kind in DIAGNOSTICS if kind.startswith("meter_"))
CANDIDATE_CHECKS: tuple[str, ...] = tuple(kind for kind in DIAGNOSTICS if kind.startswith("candidates_"))


def sentences(subject: Any, kinds: Iterable[str]) -> list[str]:
    """One for each kind of trouble that a concrete `subject` has."""
    findings = [(DIAGNOSTICS[kind].test(subject), DIAGNOSTICS[kind].sentence) for kind in kinds]
    return [sentence.format(r=subject, found=found) for found, sentence in findings if found]


def warn_or_raise(subjects: Sequence[Any], kinds: Sequence[str]) -> None:
    """Outside a trace, raise the first error and give each warning once, pointed at the user's line."""
    if is_traced(subjects):
        return

    def found(severity: str) -> list[str]:
        chosen = [kind for kind in kinds if DIAGNOSTICS[kind].severity == severity]
        return [sentence for subject in subjects for sentence in sentences(subject, chosen)]

    if errors := found("error"):
        raise ValueError(errors[0])
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame = frame.f_back
        level = level + 1
    for sentence in dict.fromkeys(found("warning")):
        warnings.warn(sentence, RiskWarning, stacklevel=level)


class _Precision(NamedTuple):
    error: Tree
    used: jax.Array
    tolerance: ArrayLike | None
    unit: str


def warn_of_precision(results: Sequence[Any], tolerance: ArrayLike | None, unit: str = "replicates") -> None:
    warn_or_raise([_Precision(r.monte_carlo_error, r.used, tolerance, unit) for r in results], ["tolerance_missed"])
