"""Every reason to distrust a result: one table, which feeds errors, warnings, printed notes and HTML alike."""

import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._pytree import Tree, is_traced

HEALTHY = {"converged": True, "diverged": False}  # What is assumed of a fit whose info does not say.


class RiskWarning(UserWarning):
    """An estimate was computed, but something about it needs a look."""


class Diagnostic(NamedTuple):
    """If `test(r)` finds something in a concrete result `r`, the sentence is filled in with `r` and `found`."""

    test: Callable[[Any], Any]
    sentence: str
    severity: Literal["note", "warning", "error"] = "warning"


def flag(info: Mapping[str, Any], name: str) -> Any:
    return info.get(name, HEALTHY[name])


def entries(tree: Tree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def _flagged(r: Any, name: str) -> int:
    """Among the replicates that ran."""
    return int(np.sum(np.ravel(flag(r.replicates.info, name))[: int(r.used)] != HEALTHY[name]))


def _nothing_tested(r: Any) -> bool:
    return bool(np.isnan(np.asarray(r.replicates.test)).all())


def _finite(value: Tree) -> bool:
    return bool(np.isfinite(entries(value)).all())


def _named(r: Any, flags: ArrayLike) -> list[Any]:
    return [name for name, hit in zip(r._names, np.asarray(flags), strict=True) if hit]


def _of_candidates(flags: Callable[[Any], Any], subject: str) -> Diagnostic:
    """`flags` takes the candidates' `Assessment`, and marks those that the sentence is about."""

    def test(r: Any) -> str:
        hit = list(map(repr, _named(r, flags(r._found))))
        listed = ", ".join(hit[:5]) + (", ..." if len(hit) > 5 else "")
        return f"{len(hit)} of {len(r._names)} candidates: {listed}" if hit else ""

    return Diagnostic(test, subject + " for {found}.")


_STANDARDISE = "Standardise the features, or use a stronger penalty."
_NO_WIDTH = "so the interval has no width. It shows nothing about the error."

DIAGNOSTICS: dict[str, Diagnostic] = {
    # One fit, given its info.
    "fit_unconverged": Diagnostic(
        lambda info: not flag(info, "converged"), f"The fit did not converge. {_STANDARDISE}"
    ),
    "fit_diverged": Diagnostic(
        lambda info: flag(info, "diverged"), "The fit diverged in training. Lower the learning rate."
    ),
    "probabilities": Diagnostic(
        bool, "The class scores look like probabilities, but log_loss and brier take logits. Return their log."
    ),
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
    "undefined": Diagnostic(
        lambda r: int(r.undefined),
        "{found} of {r.used} replicates were skipped: the score is undefined on their rows (one class?). "
        "Use strata= or larger test sets.",
    ),
    "unconverged": Diagnostic(
        lambda r: _flagged(r, "converged"), "{found} of {r.used} replicates did not converge. " + _STANDARDISE
    ),
    "failed_candidates": Diagnostic(
        lambda r: np.count_nonzero(r.replicates.info.get("failed_candidates", 0)),
        "{found} of {r.used} replicates chose among candidates of which some had no finite risk.",
    ),
    "diverged": Diagnostic(
        lambda r: _flagged(r, "diverged"),
        "{found} of {r.used} replicates diverged in training. Lower the learning rate.",
    ),
    "nothing_tested": Diagnostic(
        lambda r: not int(r.failed) and _nothing_tested(r),
        "No replicate has a test row of positive weight, so there is no estimate. Check the plan.",
    ),
    "echoes_training": Diagnostic(
        lambda r: r._echoes_training,
        "Leave-one-out merely repeats the training error: no prediction reacts to one row, so it cannot show "
        "overfitting. Try KFold.",
        "note",
    ),
    # The bootstrap estimates of risk.
    "small_strata": Diagnostic(
        lambda r: float(r._in_bag) > 0.66,
        "With such small strata or so few groups, a sample holds {r._in_bag:.2f} of the rows, not 0.632, "
        "so the .632 estimates are off. Use out_of_bag, or merge strata.",
    ),
    "model_unconverged": Diagnostic(lambda r: not r._model_converged, "The fit on all rows did not converge."),
    "model_failed": Diagnostic(
        lambda r: not r.failed and not _finite(r.apparent), "The fit on all rows has a loss that is not finite."
    ),
    "overfits": Diagnostic(
        lambda r: float(r.relative_overfitting) > 0.5,
        "The learner overfits heavily, so corrected and e632 flatter it. Trust e632_plus.",
        "note",
    ),
    "never_tested": Diagnostic(
        lambda r: int(r.never_tested),
        "{found} rows were never out of bag and are skipped. Use more replicates.",
        "note",
    ),
    # Intervals for a risk.
    "risk_not_finite": Diagnostic(
        lambda r: not _finite(r.risk),
        "The risk is not finite. Look for predictions that are not, labels outside 0..classes-1, or a score that is "
        "undefined on these rows (one class?).",
    ),
    "few_rows": Diagnostic(
        lambda r: _finite(r.risk) and not _finite(r.standard_error),
        "There are too few rows or groups (of some class, for a score) for a standard error.",
    ),
    "constant_rows": Diagnostic(
        lambda r: r._trials is None and float(r.standard_error) == 0,
        "The result does not vary from row to row, so the interval has no width. Use more rows.",
        "note",
    ),
    "constant_losses": Diagnostic(
        lambda r: float(r.standard_error) <= 1e-6 * abs(float(r.estimate)), f"The test losses do not vary, {_NO_WIDTH}"
    ),
    "few_test_sets": Diagnostic(
        lambda r: not r.failed and not _finite(r.standard_error),
        "Too few test sets have a value for an interval. Use strata=, or more rows of positive weight.",
    ),
    "few_pairs": Diagnostic(
        lambda r: not _finite(r.p_value) and not int(r.a.failed) + int(r.b.failed),
        "Too few test sets have a value for a comparison. Use strata=, or a loss for each row.",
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
    "candidates_failed": _of_candidates(
        lambda found: found.failed,
        "Replicates gave a loss that is not finite (too few training rows? a learning rate too high?)",
    ),
    "candidates_without_risk": _of_candidates(
        lambda found: ~np.isfinite(np.asarray(found.risk)), "There is no finite risk, and so no chance to win,"
    ),
    "candidates_undefined": _of_candidates(
        lambda found: found.undefined, "Replicates where the score is undefined (one class? use strata=) were skipped"
    ),
    "candidates_unconverged": _of_candidates(
        lambda found: ~np.asarray(found.replicates.info["converged"]).all(axis=-1),
        "Replicates did not converge (standardise the features, or use a stronger penalty)",
    ),
    "candidates_diverged": _of_candidates(
        lambda found: np.asarray(found.replicates.info["diverged"]).any(axis=-1),
        "Replicates diverged in training (lower the learning rate)",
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
    "winner_unconverged": Diagnostic(
        lambda info: not flag(info, "converged") or flag(info, "diverged"),
        "The winner's fit on all rows did not converge.",
    ),
    "refit_unconverged": Diagnostic(lambda r: not r._healthy, "The winner's refit did not converge."),
    "criteria_unconverged": Diagnostic(
        lambda r: _named(r, ~np.asarray(r._converged)), "The candidates {found} did not converge. " + _STANDARDISE
    ),
    "no_likelihood": Diagnostic(
        lambda r: _named(r, ~np.isfinite(np.asarray(r._columns["aic"]))),
        "The candidates {found} have no finite likelihood (a perfect fit?), and get no weight.",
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
    "descent_unconverged": Diagnostic(
        lambda r: not r._converged, "Some fits did not converge, so their gradients are off. Standardise the features."
    ),
    # Runs.
    "imprecise": Diagnostic(
        lambda r: r.tolerance is not None and not (entries(r.error).max() < r.tolerance and entries(r.error).any()),
        "All {r.used} {r.unit} did not reach tolerance={r.tolerance}.",
    ),
    "code_unverified": Diagnostic(
        bool,
        "The checkpoint {r.path} was written by other versions of jaxrisk or JAX, so it cannot show that the code "
        "of your own functions is unchanged. If you changed them, delete it and start again.",
    ),
}

REPLICATE_CHECKS = (
    *("always_undefined", "failed", "undefined", "unconverged"),
    *("failed_candidates", "diverged", "nothing_tested"),
)
CANDIDATE_CHECKS: tuple[str, ...] = tuple(kind for kind in DIAGNOSTICS if kind.startswith("candidates_"))


def sentences(subject: Any, kinds: Iterable[str]) -> list[str]:
    """One for each kind of trouble that a concrete `subject` has."""
    findings = [(DIAGNOSTICS[kind].test(subject), DIAGNOSTICS[kind].sentence) for kind in kinds]
    return [sentence.format(r=subject, found=found) for found, sentence in findings if found]


def announce(subjects: Sequence[Any], kinds: Sequence[str]) -> None:
    """Outside a trace, raise the first error and give each warning once, pointed at the user's line."""
    if is_traced(subjects):
        return

    def found(severity: str) -> list[str]:
        chosen = [kind for kind in kinds if DIAGNOSTICS[kind].severity == severity]
        return [sentence for subject in subjects for sentence in sentences(subject, chosen)]

    if errors := found("error"):
        raise ValueError(errors[0])
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame, level = frame.f_back, level + 1
    for sentence in dict.fromkeys(found("warning")):
        warnings.warn(sentence, RiskWarning, stacklevel=level)


class _Precision(NamedTuple):
    error: Tree
    used: jax.Array
    tolerance: ArrayLike | None
    unit: str


def announce_precision(results: Sequence[Any], tolerance: ArrayLike | None, unit: str = "replicates") -> None:
    announce([_Precision(r.monte_carlo_error, r.used, tolerance, unit) for r in results], ["imprecise"])
