"""Early stopping as a masked scan, and the validation rows that it watches."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.derivatives import with_derivative_of
from jaxrisk._numerics.modes import lenient
from jaxrisk._pytree import Count, Number, Tree, as_partial, assign, choose, pytree
from jaxrisk.data._options import hyperparameter, whole_number
from jaxrisk.learners._epochs import Info, as_carry, blank_history, recorded, repeat
from jaxrisk.learners._model import nan_where, unwrapped
from jaxrisk.learners._sample import Sample
from jaxrisk.learners._stopping import Stopping, one_loss
from jaxrisk.plans._inner import as_default, inner_plan
from jaxrisk.plans._plan import Split, Splitter, check_test_rows


@pytree
class EarlyStopping:
    """A rule by which each replicate stops by itself, and returns the model of its best epoch.

    Args:
        validation: splits the replicate's training rows. Of several splits the last is used, so `TimeSeries` validates
            on the latest rows. So does the default, if the outer plan is in time order.
        patience: stop after this many epochs in a row without an improvement.
        min_delta: an epoch improves if it lowers the best validation loss by more than this.

    References:
        Prechelt (1998), "Early stopping - but when?"

    >>> EarlyStopping(plans.HoldOut(0.1), patience=5).patience
    5
    """

    validation: plans.Plan = as_default(plans.HoldOut(0.2))
    patience: Count = 10
    min_delta: Number = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.validation, plans.Plan) or isinstance(self.validation, plans.LeaveOneOut):
            raise ValueError(
                "validation must be a plan that sets several rows aside, such as plans.HoldOut(0.2), "
                f"but it is {self.validation!r}."
            )
        check_test_rows(self.validation)
        patience, min_delta = _checked_rule(self.patience, self.min_delta)
        assign(self, patience=patience, min_delta=min_delta)

    @lenient()
    def start(self, params: Tree, loss: ArrayLike = np.inf) -> Stopping:
        """This rule as a state for a loop of your own, which brings its own validation rows.

        Args:
            params: any pytree. It keeps a copy.
            loss: their validation loss. If given, they are the best until an epoch improves on them.

        Returns:
            A `Stopping`, with `.update(loss, params)`, `.done`, `.best` and `.best_epoch`.

        >>> stopping, w = EarlyStopping(patience=2).start(0.0), 0.0
        >>> while not stopping.done:
        ...     w += 1
        ...     stopping = stopping.update((w - 3) ** 2, w)
        >>> float(stopping.best), int(stopping.best_epoch), w
        (3.0, 3, 5.0)
        """
        state = Stopping._of(as_carry(params), one_loss(loss, "loss must be"), self.patience, self.min_delta)
        return jax.tree.map(jnp.copy, state)

    def _split(self, key: jax.Array, sample: Sample) -> tuple[plans.Plan, Split]:
        """Of a fit's training rows, and the plan that made it."""
        n = len(sample.weight)
        plan = inner_plan(self.validation, n, sample.outer.groups, sample.outer.gap, sample.outer.periods)
        return plan, Splitter.of(plan, key, n, sample.weight > 0)(jnp.int32(plan._count(n) - 1))


def _checked_rule(patience: Count, min_delta: Number) -> tuple[int, Any]:
    return whole_number(patience, "patience"), hyperparameter(min_delta, "min_delta")


class _Progress(NamedTuple):
    state: Tree
    stopping: Stopping
    history: Info


def stop_early(
    step: Callable[[Tree, jax.Array], Tree],
    validate: Callable[[Tree], ArrayLike],
    state: Tree,
    epochs: int,
    patience: Count,
    min_delta: Number,
    kept: Callable[[Tree], Tree] = lambda state: state,
    watched: Callable[[Tree], Info] | None = None,
) -> tuple[Tree, Info]:
    """`early_stop` behind the input boundary. Only the part `kept(state)` is validated and returned.

    With `watched`, the info also has what that gives of the kept part and the "validation_loss", for each epoch.
    """
    traced = jax.jit(step)  # Both loops below then share one trace.

    def seen(state: Tree, loss: jax.Array) -> Info:
        return {} if watched is None else watched(kept(state)) | {"validation_loss": loss}

    def advance(old: _Progress, epoch: jax.Array) -> _Progress:
        state = traced(old.state, epoch)
        loss = one_loss(validate(kept(state)), "validate must return")
        stopping = old.stopping._advanced(loss, kept(state))
        return _Progress(state, stopping, recorded(old.history, epoch, seen(state, loss)))

    def again(old: tuple[Tree, jax.Array], epoch: jax.Array) -> tuple[Tree, jax.Array]:
        """While others of the batch go on, a finished member repeats its first step, which is known to be finite."""
        return traced(*choose(epoch < end.best_epoch, (old[0], epoch), (state, zero))), epoch + 1

    zero = jnp.int32(0)
    start = Stopping._of(kept(state), np.inf, jnp.asarray(patience), jnp.asarray(min_delta))
    history = blank_history(jax.eval_shape(seen, state, start.best_loss), epochs)
    _, end, history = repeat(advance, _Progress(state, start, history), epochs, lambda now: ~now.stopping.done)
    # The later epochs play no part in the derivative, and may have diverged. So it comes from a second loop, which
    # XLA drops if nothing is differentiated. That of a step with effects, such as printing, would stay and repeat them.
    best = end._best
    if not traced.trace(state, zero).jaxpr.effects:
        retrained = repeat(again, (state, zero), epochs, lambda now: now[1] < end.best_epoch)[0]
        best = with_derivative_of(best, kept(retrained))
    info = {"epochs": end.epochs, "best_epoch": end.best_epoch, "diverged": end.diverged}
    return nan_where(end.best_epoch == 0, best), info | history


def _takes_epoch(step: Callable[..., Tree]) -> bool:
    try:
        inspect.signature(step).bind(None)
    except TypeError:
        return True
    except ValueError:  # Some compiled functions have no signature.
        pass
    return False


@jit(static_argnums=(0, 1))
def _early_stop(
    epochs: int, takes_epoch: bool, step: Any, validate: Any, state: Tree, patience: Count, min_delta: Number
) -> tuple[Tree, Info]:
    def advance(state: Tree, epoch: jax.Array) -> Tree:
        new = as_carry(step(unwrapped(state), epoch) if takes_epoch else step(unwrapped(state)))
        before, after = (jax.tree.map(jnp.shape, tree) for tree in (state, new))
        if jax.tree.flatten(before) != jax.tree.flatten(after):
            raise ValueError(
                f"step must return a state like the one it is given, {before}, and nothing else: got {after}."
            )
        return new

    return stop_early(advance, lambda state: validate(unwrapped(state)), state, epochs, patience, min_delta)


def early_stop(
    step: Callable[..., Tree],
    validate: Callable[[Tree], ArrayLike],
    state: Tree,
    *,
    epochs: int,
    patience: int = 10,
    min_delta: Number = 0.0,
) -> tuple[Tree, Info]:
    """Repeat `state = step(state)` until `validate(state)` stops falling.

    It works under `vmap`, where each member stops by itself, and under `grad`.

    Args:
        step: trains for one epoch. It is traced, so a Python iterator in it would be read only once: for such a loop,
            use `EarlyStopping.start`. If it requires two arguments it also gets the epoch, counted from 0.
        validate: gives one number, where lower is better.
        state: any pytree, such as parameters, an optimizer's state and a key.
        epochs: the most to run.
        patience: stop after this many epochs in a row without an improvement.
        min_delta: an epoch improves if it lowers the best validation loss by more than this.

    Returns:
        The best state, and a dict: "epochs" (how many ran), "best_epoch" (counted from 1) and "diverged". A validation
        loss that is not finite ends the loop; if that happens in the first epoch, the state is NaN.

    References:
        Prechelt (1998), "Early stopping - but when?"

    >>> best, info = early_stop(lambda s: s + 1, lambda s: (s - 3) ** 2, 0.0, epochs=100, patience=2)
    >>> float(best), int(info["best_epoch"]), int(info["epochs"])
    (3.0, 3, 5)
    """
    for name, fn in (("step", step), ("validate", validate)):
        if not callable(fn):
            raise ValueError(f"{name} must be a function of the state, but it is {fn!r}.")
    best, info = _early_stop(
        whole_number(epochs, "epochs"),
        _takes_epoch(step),
        as_partial(step),
        as_partial(validate),
        as_carry(state),
        *_checked_rule(patience, min_delta),
    )
    return unwrapped(best), info
