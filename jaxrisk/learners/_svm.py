"""Support vector classification, one class against one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._inputs.labels import Target
from jaxrisk._inputs.options import hyperparameter
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.learners._base import BaseLearner, Fit, Sample
from jaxrisk.learners._basis import anchor
from jaxrisk.learners._kernels import Expansion, Kernel, training_rows
from jaxrisk.learners._linear import Linear
from jaxrisk.learners._svm_solver import Dual, Splitting, finished, minimise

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
class _Shared:
    origin: jax.Array
    kernel: jax.Array
    diagonal: jax.Array
    overflows: jax.Array
    splitting: Splitting | None = None
    # The all-rows fit: its coefficients, whether they converged and in how many steps, its margins and weights.
    solution: Any = None
    margins: Any = None
    weight: Any = None


@pytree
class Svm(BaseLearner):
    C: Any
    kernel: Kernel
    classes: Target = static()

    @property
    def _count(self) -> int:
        return self.classes.classes or 2

    def _predict(self, model: Expansion | Linear, x: Tree) -> jax.Array:
        return _scores(self.kernel.predict(model, x), self._count)

    def _kernel_of(self, sample: Sample) -> _Shared:
        x = sample.features
        # The intercept absorbs a shift of the linear kernel's features, and centred ones keep more digits.
        origin = anchor(x, sample.weight) if self.kernel.name == "linear" else jnp.zeros_like(x[0])
        kernel, overflows = self.kernel.matrix(x - origin)
        return _Shared(origin, kernel, jnp.diagonal(kernel), overflows)

    def _for_pairs(self, fn: Any, shared: _Shared, sample: Sample, *args: Tree) -> Tree:
        """`fn(dual, *args)` for each pair of classes."""
        sign = dot(_pairs(self._count), jax.nn.one_hot(sample.y, self._count, axis=0))
        cap = jnp.where(sign * sample.weight != 0, self.C * sample.weight, 0)
        return jax.vmap(lambda s, c, *rest: fn(Dual(shared.kernel, shared.diagonal, s, c), *rest))(sign, cap, *args)

    def _solution(self, shared: _Shared, sample: Sample) -> tuple[jax.Array, jax.Array, jax.Array]:
        shared, sample, fixed = lax.stop_gradient((shared, sample, self))
        if shared.splitting is None:
            start = jnp.zeros((len(_pairs(self._count)), len(sample.weight)), sample.weight.dtype)
        else:
            guess = shared.solution[0] * ratio(sample.weight, shared.weight, 0)
            start = fixed._for_pairs(shared.splitting.start, shared, sample, guess, shared.margins)
        return fixed._for_pairs(minimise, shared, sample, start)

    def _as_fit(self, shared: _Shared, sample: Sample, solution: tuple[jax.Array, ...]) -> Fit:
        a, intercept, margins = self._for_pairs(finished, shared, sample, solution[0])
        spoiled = jnp.any(shared.overflows & (sample.weight > 0))
        intercept = jnp.where(spoiled, jnp.nan, intercept)
        model: Expansion | Linear = Expansion(training_rows(sample.features, sample.weight), a.T, intercept)
        if self.kernel.name == "linear":
            coef = dot(a, sample.features - shared.origin)
            model = Linear(coef.T, intercept - dot(coef, shared.origin))
        scores = _scores(jnp.where(spoiled | shared.overflows, jnp.nan, margins).T, self._count)
        return Fit(model, scores, {"converged": solution[1].all() & ~spoiled, "steps": solution[2].max()})

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._train(self._kernel_of(sample), key, sample)

    def _share(self, key: jax.Array, sample: Sample) -> _Shared:
        shared = self._kernel_of(sample)
        if len(shared.kernel) > _WARM_ROWS or len(_pairs(self._count)) > _WARM_PAIRS:
            return shared
        solution = self._solution(shared, sample)
        margins = self._for_pairs(finished, shared, sample, solution[0])[2]
        splitting = Splitting.of(shared.kernel, solution[0])
        return replace(shared, splitting=splitting, solution=solution, margins=margins, weight=sample.weight)

    def _train_all(self, shared: _Shared, key: jax.Array, sample: Sample) -> Fit:
        return self._as_fit(shared, sample, shared.solution or self._solution(shared, sample))

    def _train(self, shared: _Shared, key: jax.Array, sample: Sample) -> Fit:
        return self._as_fit(shared, sample, self._solution(shared, sample))


def svm(
    C: Any = 1.0, kernel: str = "rbf", gamma: Any = None, classes: Any = 2, *, degree: int = 3, coef0: Any = 0.0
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
    return Svm(C, Kernel.of(kernel, gamma, degree, coef0), Target.of(classes or 0)._replace(margins=True))
