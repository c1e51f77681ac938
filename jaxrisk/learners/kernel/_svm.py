"""Support vector classification, one class against one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.conditioning import anchor
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._labels import Classes, Target
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._model import Linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners.kernel._kernels import Expansion, Kernel, training_rows
from jaxrisk.learners.kernel._svm_solver import Admm, Dual, differentiable_solution, minimise

# A warm start multiplies by a matrix over all rows for each pair of classes. Past these sizes it does not pay.
_WARM_ROWS = 4096
_WARM_PAIRS = 3


def _pairs(classes: int) -> np.ndarray:
    """`(pairs, classes)`, in LIBSVM's order: -1 for a pair's first class and 1 for its second."""
    first, second = np.triu_indices(classes, 1)
    return np.eye(classes, dtype=np.float32)[second] - np.eye(classes, dtype=np.float32)[first]


def _scores(margins: jax.Array, classes: int) -> jax.Array:
    """scikit-learn's `decision_function`: each class's votes, with ties broken by its summed margins."""
    if classes == 2:
        return margins * jnp.array([-0.5, 0.5], margins.dtype)
    pairs = _pairs(classes).astype(margins.dtype)
    votes = dot((margins > 0).astype(margins.dtype), pairs) + np.sum(pairs < 0, axis=0, dtype=pairs.dtype)
    total = dot(margins, pairs)
    return votes + total / (3 * (jnp.abs(total) + 1))


@pytree
class _State:
    origin: jax.Array
    kernel: jax.Array
    diagonal: jax.Array
    overflows: jax.Array
    admm: Admm | None = None
    # The all-rows fit: its coefficients, whether they converged and in how many steps, its margins and weights.
    solution: tuple[jax.Array, jax.Array, jax.Array] | None = None
    margins: jax.Array | None = None
    weight: jax.Array | None = None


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

    def _kernel_of(self, sample: Sample) -> _State:
        x = sample.features
        # The intercept absorbs a shift of the linear kernel's features, and centred ones keep more digits.
        origin = anchor(x, sample.weight) if self.kernel.name == "linear" else jnp.zeros_like(x[0])
        kernel, overflows = self.kernel.matrix(x - origin)
        return _State(origin, kernel, jnp.diagonal(kernel), overflows)

    def _for_pairs(self, fn: Callable[..., Tree], state: _State, sample: Sample, *args: Tree) -> Tree:
        """`fn(dual, *args)` for each pair of classes."""
        sign = dot(_pairs(self._count), jax.nn.one_hot(sample.y, self._count, axis=0))
        cap = jnp.where(sign * sample.weight != 0, self.C * sample.weight, 0)
        return jax.vmap(lambda s, c, *rest: fn(Dual(state.kernel, state.diagonal, s, c), *rest))(sign, cap, *args)

    def _solution(self, state: _State, sample: Sample) -> tuple[jax.Array, jax.Array, jax.Array]:
        state, sample, fixed = lax.stop_gradient((state, sample, self))
        if state.admm is None or state.solution is None or state.weight is None:
            start = jnp.zeros((len(_pairs(self._count)), len(sample.weight)), sample.weight.dtype)
        else:
            guess = state.solution[0] * ratio(sample.weight, state.weight, 0)
            start = fixed._for_pairs(state.admm.start, state, sample, guess, state.margins)
        return fixed._for_pairs(minimise, state, sample, start)

    def _train(self, state: _State | None, key: jax.Array, sample: Sample) -> Fit:
        state = state or self._kernel_of(sample)
        solution = state.solution if sample.whole and state.solution else self._solution(state, sample)
        a, intercept, margins = self._for_pairs(differentiable_solution, state, sample, solution[0])
        overflowed = jnp.any(state.overflows & (sample.weight > 0))
        intercept = jnp.where(overflowed, jnp.nan, intercept)
        model: Expansion | Linear = Expansion(training_rows(sample.features, sample.weight), a.T, intercept)
        if self.kernel.name == "linear":
            coef = dot(a, sample.features - state.origin)
            model = Linear(coef.T, intercept - dot(coef, state.origin))
        scores = _scores(jnp.where(overflowed | state.overflows, jnp.nan, margins).T, self._count)
        return Fit(model, scores, {"converged": solution[1].all() & ~overflowed, "steps": solution[2].max()})

    def _prepare(self, key: jax.Array, sample: Sample) -> _State:
        state = self._kernel_of(sample)
        if len(state.kernel) > _WARM_ROWS or len(_pairs(self._count)) > _WARM_PAIRS:
            return state
        solution = self._solution(state, sample)
        margins = self._for_pairs(differentiable_solution, state, sample, solution[0])[2]
        admm = Admm.of(state.kernel, solution[0])
        return replace(state, admm=admm, solution=solution, margins=margins, weight=sample.weight)


def svm(
    C: ArrayLike = 1.0,
    kernel: str = "rbf",
    gamma: ArrayLike | None = None,
    classes: Classes = 2,
    *,
    degree: int = 3,
    coef0: ArrayLike = 0.0,
) -> BaseLearner:
    """For each pair of classes, minimise `C * sum(weight * hinge) + norm(f)**2 / 2`, with a free intercept.

    `kernel` is "linear", "rbf" or "poly"; `gamma=None` is 1/features. Scores are margins and no logits: for two
    classes `[-f/2, f/2]`, for more scikit-learn's `decision_function`. The model has `.intercept` and, with a
    column for each pair, `.coef` (linear kernel) or `.dual_coef` for its `.rows`.

    >>> model = svm(kernel="linear").fit(jax.random.key(0), [[0], [4]], [0, 1])
    >>> model.coef.tolist(), model.intercept.tolist()
    ([[0.5]], [-1.0])
    """
    C = hyperparameter(C, "C", positive=True)
    return Svm(C, Kernel.of(kernel, gamma, degree, coef0), Target.of_classifier(classes)._replace(margins=True))
