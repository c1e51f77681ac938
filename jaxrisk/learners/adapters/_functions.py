"""A user's own code as a learner."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._diagnostics import HEALTHY
from jaxrisk._numerics.jaxprs import depends
from jaxrisk._pytree import Tree, assign, pytree, row_count, static, take
from jaxrisk.data._labels import Target
from jaxrisk.data._options import function
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._model import portable, unwrapped
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._row_wise import check_row_wise
from jaxrisk.learners._sample import Sample

_MOST_SIZES = 32  # Each training size is compiled, and run, for every replicate.


@pytree
class _Unstackable:
    """Stands for models whose shapes differ from one replicate to the next."""


def check_stackable(model: Tree) -> Tree:
    if any(isinstance(m, _Unstackable) for m in jax.tree.leaves(model, lambda m: isinstance(m, _Unstackable))):
        raise ValueError("The models' shapes depend on the training size, which varies, so they cannot be kept.")
    return model


@pytree
class Learner(BaseLearner):
    """A learner from two pure functions.

    Pass hyperparameters with `jax.tree_util.Partial`, so that new values compile nothing.

    Args:
        fit: `fit(key, x, y, weight)` gives the model, any pytree. It sees all rows. Those of weight 0 are test rows and
            must not change the model; `check_learner` tests that.
        predict: `predict(model, x)` gives a prediction for each row; for classes, logits `(rows, classes)`.
        info: `info(model)` gives a dict of arrays, which results stack in `replicates.info`. They warn if its
            "converged" is false or its "diverged" true.

    >>> mean = Learner(lambda key, x, y, w: w @ y / w.sum(), lambda model, x: jnp.full(len(x), model))
    >>> float(mean.fit(jax.random.key(0), [0, 0, 0], [1.0, 3.0, 50.0], [1, 1, 0]))
    2.0
    """

    _fit_with: Callable[..., Tree]
    _predict_with: Callable[..., Tree]
    _takes_rows: bool = static()
    _info_with: Callable[..., Tree] | None = None

    def __init__(
        self, fit: Callable[..., Tree], predict: Callable[..., Tree], *, info: Callable[..., Tree] | None = None
    ) -> None:
        fit = function(fit, "fit", "fit(key, x, y, weight)")
        assign(self, _fit_with=fit, _predict_with=function(predict, "predict", "predict(model, x)"), _takes_rows=False)
        assign(self, _info_with=None if info is None else function(info, "info", "info(model)"))

    @staticmethod
    def from_rows(
        fit: Callable[..., Tree], predict: Callable[..., Tree], *, info: Callable[..., Tree] | None = None
    ) -> "Learner":
        """A learner from existing training code, which is handed the training rows alone.

        The plan's training sizes must be known in advance.

        Args:
            fit: `fit(key, x, y)` gives the model. It must be traceable.
            predict: as for `Learner`.
            info: as for `Learner`.

        Returns:
            The learner.
        """
        learner = Learner(fit, predict, info=info)
        assign(learner, _takes_rows=True)
        return learner

    @property
    def _target(self) -> Target:
        return Target(own=True)

    def _predict(self, model: Tree, x: Tree) -> Tree:
        prediction = self._predict_with(unwrapped(model), x)
        for leaf in jax.tree.leaves(prediction):
            if jnp.shape(leaf)[:1] != (row_count(x),):
                raise ValueError(f"predict must give one entry for each of {row_count(x)} rows: got {jnp.shape(leaf)}.")
        check_row_wise(partial(self._predict_with, unwrapped(model)), x, prediction)
        return prediction

    def _info(self, model: Tree) -> dict[str, jax.Array]:
        info = {} if self._info_with is None else self._info_with(unwrapped(model))
        if not isinstance(info, dict) or not all(
            isinstance(k, str) and not isinstance(v, dict) for k, v in info.items()
        ):
            raise ValueError(f"info must return a dict of name to number or array, but it returned {info!r}.")
        return {name: jnp.asarray(value, bool if name in HEALTHY else None) for name, value in info.items()}

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        if self._takes_rows:
            return self._fit_rows(key, sample)

        def run(weight: jax.Array, data: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
            model = portable(self._fit_with(key, *data, weight))
            return self._predict(model, sample.x), model

        traced = jax.jit(run)
        arguments = sample.weight, (sample.x, sample.y)
        prediction, model = traced(*arguments)
        jaxpr = jax.make_jaxpr(traced)(*arguments).jaxpr
        outputs = len(jax.tree.leaves(prediction))
        is_weight = [True] + [False] * (len(jaxpr.invars) - 1)
        reads_data = any(depends(jaxpr, [not flag for flag in is_weight])[:outputs])
        if reads_data and not any(depends(jaxpr, is_weight)[:outputs]):
            raise ValueError(
                "This fit reads the data but ignores weight, so it would train on the test rows (weight 0). "
                "Use weight in fit, or wrap a fit(key, x, y) in Learner.from_rows."
            )
        return Fit(model, prediction, self._info(model))

    def _fit_rows(self, key: jax.Array, sample: Sample) -> Fit:
        sizes = sample.outer.sizes
        if sizes is None or len(sizes) > _MOST_SIZES:
            raise ValueError(
                f"Learner.from_rows needs whole rows, and at most {_MOST_SIZES} training sizes known in advance. "
                "That rules out weight=, plans that draw weights, randomly drawn or traced groups, and use inside "
                "another learner's plan (as in tuned). There, write fit(key, x, y, weight) and use "
                "Learner(fit, predict)."
            )
        ends = jnp.cumsum(sample.weight.astype(jnp.int32))

        def of_size(size: int) -> tuple[Tree, ...]:
            # The branch of another size runs too, under vmap. It must also see training rows only.
            rows = jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop"))
            rows = rows[jnp.arange(size) % jnp.maximum(ends[-1], 1)]
            model = portable(self._fit_with(key, *take((sample.x, sample.y), rows)))
            return model, self._predict(model, sample.x), self._info(model)

        fits = [of_size(size) for size in sizes]
        if any(_shapes(model) != _shapes(fits[0][0]) for model, *_ in fits):
            fits = [(_Unstackable(), *rest) for _, *rest in fits]
        which = jnp.argmax(jnp.array(sizes) == ends[-1]).astype(jnp.int32)
        return Fit(*jax.tree.map(partial(lax.select_n, which), *jax.tree.map(jnp.asarray, fits)))


def _shapes(tree: Tree) -> Any:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
