"""Support vector classification, one class against one."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.conditioning import anchor
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._labels import Classes, Target
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._model import Linear
from jaxrisk.learners._protocol import Fit, Shared
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.kernel._kernels import Expansion, Kernel, KernelName, expansion_rows
from jaxrisk.learners.kernel._svm_solver import Admm, Dual, differentiable_solution, minimise

_WARM_SIZE = 2**27  # The most numbers in the inverses that give warm starts: one for each pair of classes.
_WARM_ROWS = 800  # Among several pairs, those with fewer rows are solved as quickly from 0.
_TOGETHER = 2**11, 2**14  # The rows of pairs that are solved side by side: on CPU, and on an accelerator.


def _pairs(classes: int) -> np.ndarray:
    """In LIBSVM's order. A positive margin favours the second class."""
    return np.stack(np.triu_indices(classes, 1), axis=1).astype(np.int32)


def _scores(margins: jax.Array, classes: int) -> jax.Array:
    """scikit-learn's `decision_function`: each class's votes, with ties broken by its summed margins."""
    if classes == 2:
        return margins * jnp.array([-0.5, 0.5], margins.dtype)
    first, second = np.eye(classes, dtype=margins.dtype)[_pairs(classes).T]
    total = dot((second - first).T, margins.T)
    votes = dot((second - first).T, (margins.T > 0).astype(margins.dtype)) + first.sum(axis=0)[:, None]
    return (votes + total / (3 * (jnp.abs(total) + 1))).T


class _Warm(NamedTuple):
    """A pair's fit on all rows."""

    solution: tuple[jax.Array, jax.Array, jax.Array]  # Its coefficients, whether they converged, and the steps.
    margins: jax.Array
    cap: jax.Array
    admm: Admm


@pytree
class _SharedKernel:
    origin: jax.Array
    kernel: jax.Array
    overflows: jax.Array
    rows: jax.Array | None  # For each pair of classes: its rows, then others. None if a pair takes all rows.
    warm: _Warm | None = None


def _solved(dual: Dual, warm: _Warm | None) -> tuple[jax.Array, jax.Array, jax.Array]:
    dual, warm = lax.stop_gradient((dual, warm))
    if warm is None:
        return minimise(dual, jnp.zeros_like(dual.cap))
    guess = warm.solution[0] * ratio(dual.cap, warm.cap, 0)
    return minimise(dual, warm.admm.start(dual, guess, warm.margins))


def _warmed(dual: Dual, *_: Tree) -> _Warm:
    dual = lax.stop_gradient(dual)
    solution = _solved(dual, None)
    return _Warm(solution, differentiable_solution(dual, solution[0])[2], dual.cap, Admm.of(dual.kernel, solution[0]))


@pytree
class Svm(BaseLearner):
    C: jax.Array
    kernel: Kernel
    classes: Target = static()

    @property
    def _target(self) -> Target:
        return self.classes

    @property
    def _count(self) -> int:
        return self.classes.classes or 2

    def _predict(self, model: Expansion | Linear, x: Tree) -> jax.Array:
        return _scores(self.kernel.predict(model, x), self._count)

    def _kernel_of(self, sample: Sample) -> _SharedKernel:
        x = sample.features
        rows = None
        # The intercept absorbs a shift of the linear kernel's features, and centred ones keep more digits.
        origin = anchor(x, sample.weight) if self.kernel.name == "linear" else jnp.zeros_like(x[0])
        if sample.facts.pair_rows is not None and sample.facts.pair_rows < 0.7 * len(x):
            belongs = (sample.y == _pairs(self._count)[:, :, None]).any(axis=1)
            rows = lax.top_k(belongs.astype(x.dtype), sample.facts.pair_rows)[1]
        return _SharedKernel(origin, *self.kernel.matrix(x - origin, rough=True), rows)

    def _for_pairs(self, fn: Callable[..., Tree], state: _SharedKernel, sample: Sample) -> Tree:
        """`fn(dual, warm, rows, kernel of those and all rows)` for each pair of classes."""

        def one(pair: tuple[jax.Array, jax.Array | None, _Warm | None]) -> Tree:
            (first, second), rows, warm = pair
            y, weight, across = (
                values if rows is None else values[rows] for values in (sample.y, sample.weight, state.kernel)
            )
            sign = (y == second).astype(weight.dtype) - (y == first)
            kernel = across if rows is None else across[:, rows]
            cap = jnp.where((sign != 0) & ((weight > 0) | jnp.isfinite(self.C)), self.C, 0) * weight
            return fn(Dual(kernel, jnp.diagonal(kernel), sign, cap), warm, rows, across)

        pairs = _pairs(self._count), state.rows, state.warm
        if self._count == 2:
            return jax.tree.map(lambda leaf: leaf[None], one(jax.tree.map(lambda leaf: leaf[0], pairs)))
        together = _TOGETHER[not on_cpu()] // (len(sample.y) if state.rows is None else state.rows.shape[1])
        together = max(size for size in range(1, max(together, 1) + 1) if len(pairs[0]) % size == 0)
        return lax.map(one, pairs, batch_size=together if together > 1 else None)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fitted(_solved, self._kernel_of(sample), sample)

    def _fit_replicate(self, state: _SharedKernel, key: jax.Array, sample: Sample) -> Fit:
        return self._fitted(_solved, state, sample)

    def _fitted(self, solved: Callable[..., tuple[jax.Array, ...]], state: _SharedKernel, sample: Sample) -> Fit:
        def fitted(dual: Dual, warm: _Warm | None, rows: jax.Array | None, across: jax.Array) -> tuple[jax.Array, ...]:
            a, converged, steps = solved(dual, warm)
            a, intercept, margins = differentiable_solution(dual, a)
            if rows is not None:
                margins = dot(a, across) + intercept
                a = jnp.zeros_like(sample.weight).at[rows].set(a)
            return a, intercept, margins, converged, steps

        a, intercept, margins, converged, steps = self._for_pairs(fitted, state, sample)
        overflowed = jnp.any(state.overflows & (sample.weight > 0))
        intercept = jnp.where(overflowed, jnp.nan, intercept)
        model: Expansion | Linear = Expansion(
            expansion_rows(sample.features, sample.weight, state.overflows), a.T, intercept
        )
        if self.kernel.name == "linear":
            coef = dot(a, sample.features - state.origin)
            model = Linear.through(state.origin, intercept, coef.T, 1.0)
        scores = jnp.where((overflowed | state.overflows)[:, None], jnp.nan, _scores(margins.T, self._count))
        return Fit(model, scores, {"converged": converged.all() & ~overflowed, "steps": steps.max()})

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        state = self._kernel_of(sample)
        rows = len(sample.y) if state.rows is None else state.rows.shape[1]
        if len(_pairs(self._count)) * rows**2 > _WARM_SIZE or (self._count > 2 and rows < _WARM_ROWS):
            return Shared(state)
        state = replace(state, warm=self._for_pairs(_warmed, state, sample))
        return Shared(state, self._fitted(lambda dual, warm: warm.solution, state, sample))


def svm(
    C: ArrayLike = 1.0,
    kernel: KernelName = "rbf",
    gamma: ArrayLike | None = None,
    classes: Classes = 2,
    *,
    degree: int = 3,
    coef0: ArrayLike = 0.0,
) -> BaseLearner:
    """For each pair of classes, minimise `C * sum(weight * hinge) + norm(f)**2 / 2`, with a free intercept.

    The solver stops when the optimality conditions hold to 0.00035. A pair gets at most `200 * max(rows, 200)` steps,
    which linear and polynomial kernels can exhaust on unscaled features.

    Args:
        C: the inverse strength of the penalty.
        kernel: "linear", "rbf", "poly", or a positive semi-definite `kernel(a, b)`, which gives the matrix between
            two sets of rows. The values of a `jax.tree_util.Partial` can be differentiated.
        gamma: the scale of the last two; by default 1 / features.
        classes: their number, or their labels.
        degree: of "poly".
        coef0: the constant in "poly", 0 or more.

    Returns:
        A learner that predicts margins, which are no logits: for two classes `[-f/2, f/2]`, and for more scikit-learn's
        `decision_function`. Its model has `.intercept` and, with a column for each pair, `.dual_coef` for its `.rows`,
        or with the linear kernel `.coef`. Pairs run (0, 1), (0, 2), ..., and `f > 0` favours the second class.

    References:
        - Cortes and Vapnik (1995), "Support-vector networks".
        - Chang and Lin (2011), "LIBSVM: a library for support vector machines".

    >>> model = svm(kernel="linear").fit(jax.random.key(0), [[0], [4]], [0, 1])
    >>> model.coef.tolist(), model.intercept.tolist()
    ([[0.5]], [-1.0])
    """
    C = hyperparameter(C, "C", positive=True)
    return Svm(C, Kernel.of(kernel, gamma, degree, coef0), Target.of_classifier(classes)._replace(margins=True))
