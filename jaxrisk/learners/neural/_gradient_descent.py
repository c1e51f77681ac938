"""Any model, trained with any optax optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxrisk._numerics.branching import when
from jaxrisk._numerics.derivatives import past_stops, with_derivative_of
from jaxrisk._numerics.masked import weighted_sum
from jaxrisk._pytree import Tree, pytree, static, take
from jaxrisk.data._labels import Target
from jaxrisk.data._options import function, one_of, whole_number
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._early_stopping import EarlyStopping
from jaxrisk.learners._epochs import as_carry
from jaxrisk.learners._model import unwrapped
from jaxrisk.learners._own_objective import Function, checked_terms, objective_of_rows, penalty_of
from jaxrisk.learners._parameters import after_call, finished, has_statistics, live, merged, parted, trainable
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._row_wise import check_row_wise
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.neural._batches import Batch, Batches
from jaxrisk.learners.neural._optimizer import Optimizer
from jaxrisk.learners.neural._training import Schedule, State, checked_epochs, checked_stopping
from jaxrisk.losses._measure import Loss, for_own_learner


def _pair(value: Any, what: str) -> tuple[Tree, Tree]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"With stateful=True, {what}, but it returned a {type(value).__name__}.")
    return value[0], value[1]


@pytree
class GradientDescent(BaseLearner):
    init: Callable[..., Tree]
    apply: Callable[..., Tree]
    loss: Loss | None
    early_stopping: EarlyStopping | None
    optimizer: Optimizer
    epochs: int = static()
    batch_size: int | None = static()
    stateful: bool = static()
    history: bool = static()
    objective: Function | None = None
    penalty: Function | None = None

    @property
    def _target(self) -> Target:
        return Target(own=True, logits=self.loss is not None and self.loss._traits.takes == "logits")

    def _parts(self, model: Tree) -> tuple[Tree, Tree]:
        model = unwrapped(model)
        params, state = _pair(model, "init must return (params, state)") if self.stateful else (model, None)
        return parted(params), state

    def _model(self, params: Tree, state: Tree) -> Tree:
        """An integer in the parameters is a setting, such as a number of heads. In the state it is a counter."""
        params = as_carry(params, (float,))
        return as_carry((unwrapped(params), unwrapped(as_carry(state))), ()) if self.stateful else params

    def _applied(self, params: Tree, state: Tree, x: Tree, key: jax.Array, training: bool) -> tuple[Tree, Tree]:
        """The prediction, and the model as the call leaves it."""
        called = live(params, training)
        if self.stateful:
            out, state = _pair(self.apply(called, state, x, key, training), "apply must return (out, state)")
        else:
            out = self.apply(called, x)
        return out, self._model(after_call(params, called), state) if training else None

    def _predict(self, model: Tree, x: Tree) -> Tree:
        return self._applied(*self._parts(model), x, jax.random.key(0), False)[0]

    def _losses(self, params: Tree, state: Tree, x: Tree, y: Tree, key: jax.Array, training: bool) -> tuple[Tree, Tree]:
        """Each row's, and the model as the call leaves it."""
        if self.objective is None:
            out, model = self._applied(params, state, x, key, training)
            return for_own_learner(cast(Loss, self.loss))(out, y), model
        called = live(params, training)
        losses = objective_of_rows(self.objective, called, x, y, key)
        return losses, self._model(after_call(params, called), state) if training else None

    def _held_out(self, model: Tree, x: Tree, y: Tree) -> jax.Array:
        """Under one key, so that an objective's noise does not decide between epochs."""
        return self._losses(*self._parts(model), x, y, jax.random.key(0), False)[0]

    def _pull_of_absent(self, model: Tree, sample: Sample, absent: Batch, stand_in: jax.Array) -> Tree:
        """Zeros, whose derivative by a weight of 0 is the gradient that its row would bring. No other row sees it."""
        fixed, model, data = lax.stop_gradient((self, model, (sample.x, sample.y)))
        params, state = fixed._parts(model)

        def losses(values: Tree, rows: jax.Array) -> jax.Array:
            x, y = take(data, rows)
            return fixed._held_out(fixed._model(merged(params, values), state), x, y)

        usable = jnp.isfinite(losses(trainable(params), absent.rows))
        rows = jnp.where(usable, absent.rows, stand_in)
        weight = jnp.where(usable, absent.weight, 0)
        return jax.grad(lambda at: weight @ losses(at, rows))(trainable(params))

    def _step(self, carry: State, sample: Sample, batch: Batch, absent: Batch | None, key: jax.Array) -> State:
        params, state = self._parts(carry[0])
        x, y = take((sample.x, sample.y), batch.rows)

        def objective(values: Tree) -> tuple[jax.Array, Tree]:
            now = merged(params, values)
            losses, model = self._losses(now, state, x, y, key, True)
            penalty = 0 if self.penalty is None else penalty_of(self.penalty, live(now, training=False))
            return weighted_sum(losses, batch.weight) + penalty, model

        (value, model), grad = jax.value_and_grad(objective, has_aux=True)(values := trainable(params))
        if has_statistics(params):  # Flax cuts their derivative, but predictions depend on them.
            model = with_derivative_of(model, past_stops(lambda: objective(values)[1]))
        if absent is not None:
            pull = self._pull_of_absent(carry[0], sample, absent, batch.rows[0])
            grad = with_derivative_of(grad, jax.tree.map(jnp.add, grad, pull))
        values, optimizer_state = self.optimizer.step(values, carry[1], grad, value, lambda at: objective(at)[0])
        params_now, state_now = self._parts(model)
        return self._model(merged(params_now, values), state_now), optimizer_state

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        init_key, split_key, order_key, noise_key = jax.random.split(key, 4)
        schedule = Schedule.of(split_key, sample, self.epochs, self.early_stopping)
        batches = Batches.of(order_key, schedule, self.batch_size)

        def epoch(carry: State, number: jax.Array) -> State:
            def step(carry: State, each: tuple[Batch, jax.Array]) -> tuple[State, None]:
                batch, place = each
                taken = partial(
                    self._step,
                    carry,
                    sample,
                    batch,
                    batches.absent_at(number, place),
                    jax.random.fold_in(epoch_key, place),
                )
                return taken() if batches.all_needed else when(place < batches.needed, taken, carry), None

            epoch_key = jax.random.fold_in(noise_key, number)
            if batches.steps == 1:
                return self._step(carry, sample, batches.whole(number), batches.absent_at(number, 0), epoch_key)
            return lax.scan(step, carry, (batches.of_epoch(number), jnp.arange(batches.steps)))[0]

        model = self._model(*self._parts(self.init(init_key, take(sample.x, batches.whole(jnp.int32(0)).rows))))
        if not jax.tree.leaves(values := trainable(self._parts(model)[0])):
            raise ValueError(f"init must return floating-point parameters to train, but returned {model!r}.")
        start = model, self.optimizer.start(values)
        model, info = schedule.run(epoch, self._held_out, start, self.history)
        params, buffers = self._parts(model)
        prediction = self._predict(model, sample.x)
        check_row_wise(partial(self._predict, model), sample.x, prediction)
        return Fit(self._model(finished(params), buffers), prediction, info)


def gradient_descent(
    init: Callable[..., Tree],
    apply: Callable[..., Tree],
    *,
    loss: Callable[..., jax.Array] | None = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | Callable[[], Any],
    epochs: int,
    batch_size: int | None = None,
    early_stopping: EarlyStopping | None = None,
    stateful: bool = False,
    history: bool = False,
    objective: Callable[..., jax.Array] | None = None,
    penalty: Callable[..., jax.Array] | None = None,
) -> BaseLearner:
    """Minimise the weighted mean of `loss(apply(params, x), y)`, plus any penalty, from a fresh `init` each time.

    A replicate trains as its sample would if that were written out, with a bootstrap's copies as rows of their own.
    `init` and `apply` see no other row. Floating arrays in `params` are trained and other leaves pass through, so a
    whole Equinox module will do. So will one of Flax NNX: its `Param`s train, its random streams and batch
    statistics advance, and it is switched between `train()` and `eval()`.

    Args:
        init: `init(key, x) -> params`.
        apply: `apply(params, x) -> prediction`.
        loss: one differentiable value for each row.
        optimizer: one of optax's, or better a `Partial` that makes it: `Partial(optax.adamw, 1e-3, weight_decay=0.1)`.
            New values of its floats then compile nothing, a grid of them is one batch, and they have a gradient.
        epochs: how often each training row is visited; with `early_stopping`, at most.
        batch_size: the rows in a step, reshuffled every epoch; None takes all.
        early_stopping: an `EarlyStopping`.
        stateful: for dropout and BatchNorm written as functions: `init(key, x) -> (params, state)` and
            `apply(params, state, x, key, training) -> (prediction, state)`.
        history: put the "train_loss" and the "validation_loss" after each epoch in `replicates.info`.
        objective: in place of `loss`: `objective(params, x, y, key)` gives each row's loss, with a new key at each
            step. `apply` then only predicts.
        penalty: `penalty(params)` gives one number. Early stopping and the history leave it out.

    Returns:
        A learner. Its model is `params`, or if `stateful` `(params, state)`.

    >>> from jaxrisk import losses
    >>> line = gradient_descent(lambda key, x: 0.0, lambda slope, x: slope * x,
    ...                         loss=losses.squared, optimizer=optax.sgd(0.1), epochs=30)
    >>> round(float(line.fit(jax.random.key(0), [1.0, 2.0], [3.0, 6.0])), 3)
    3.0
    """
    init = function(init, "init", "init(key, x)")
    apply = function(apply, "apply", "apply(params, x)")
    measure, objective, penalty = checked_terms(loss, objective, penalty)
    if stateful and objective is not None:
        raise ValueError("objective takes no state, so it cannot go with stateful=True. Use its key, or Flax NNX.")
    return GradientDescent(
        init,
        apply,
        measure,
        checked_stopping(early_stopping),
        Optimizer.of(optimizer),
        checked_epochs(epochs, early_stopping, history),
        None if batch_size is None else whole_number(batch_size, "batch_size"),
        bool(stateful),
        one_of(history, "history", (False, True)),
        objective,
        penalty,
    )
