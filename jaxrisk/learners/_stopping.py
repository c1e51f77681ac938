"""The rule of early stopping, as a state that any loop can carry."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.modes import lenient
from jaxrisk._pytree import Count, Number, Tree, choose, pytree, replace
from jaxrisk._report import Report
from jaxrisk.data._arrays import float_type
from jaxrisk.learners._epochs import as_carry
from jaxrisk.learners._model import unwrapped


def one_loss(loss: Any, name: str) -> jax.Array:
    is_other = loss is None or isinstance(loss, Report)
    if is_other or jnp.shape(loss) != ():
        found = f"the type {type(loss).__name__}" if is_other else f"shape {jnp.shape(loss)}"
        raise ValueError(f"{name} one number, such as a result's .risk, but got {found}.")
    return lax.stop_gradient(jnp.asarray(loss, float_type()))


@pytree
class Stopping(Report):
    """Where early stopping stands in a loop of your own. `EarlyStopping.start` makes one.

    Attributes:
        best_loss: the validation loss of `best`.
        best_epoch: the update that brought `best`, counted from 1; 0 for the starting parameters.
        epochs: the updates so far.
        diverged: a loss was not finite.
    """

    best_loss: jax.Array
    best_epoch: jax.Array
    epochs: jax.Array
    diverged: jax.Array
    _best: Tree
    _patience: Count
    _min_delta: Number

    _title = "Early stopping"
    _shown = ("best_loss", "best_epoch", "epochs", "diverged", "done")

    @staticmethod
    def _of(params: Tree, loss: ArrayLike, patience: Count, min_delta: Number) -> "Stopping":
        epoch = jnp.zeros((), jnp.int32)
        loss = jnp.where(jnp.isfinite(loss), loss, jnp.inf).astype(float_type())
        return Stopping(loss, epoch, epoch, jnp.array(False), params, patience, min_delta)

    @property
    def best(self) -> Tree:
        """The parameters of the best epoch."""
        return unwrapped(self._best)

    @property
    def done(self) -> jax.Array:
        """Whether patience has run out, or a loss was not finite."""
        return self.diverged | (self.epochs - self.best_epoch >= self._patience)

    def _advanced(self, loss: jax.Array, params: Tree) -> "Stopping":
        is_finite = jnp.isfinite(loss)
        is_better = is_finite & (loss < self.best_loss - self._min_delta)
        new = params, loss, self.epochs + 1
        best, loss, epoch = choose(is_better, new, (self._best, self.best_loss, self.best_epoch))
        return replace(self, _best=best, best_loss=loss, best_epoch=epoch, epochs=self.epochs + 1, diverged=~is_finite)

    @lenient()
    def update(self, loss: ArrayLike, params: Tree) -> "Stopping":
        """The state after one more epoch. Once it is `done` it stays as it is, so a `scan` or `vmap` may run on.

        Args:
            loss: the validation loss of `params`. Lower is better, so negate a score such as AUC.
            params: like those that it started with. It keeps a copy, so they may then be donated or changed.

        Returns:
            A new `Stopping`.
        """
        params = as_carry(params)
        before, after = (jax.tree.map(jnp.shape, tree) for tree in (self._best, params))
        if jax.tree.flatten(before) != jax.tree.flatten(after):
            raise ValueError(f"params must be like those that it started with, {before}, but got {after}.")
        return _updated(self, one_loss(loss, "loss must be"), params)


@jit()
def _updated(state: Stopping, loss: jax.Array, params: Tree) -> Stopping:
    return choose(state.done, state, state._advanced(loss, params))
