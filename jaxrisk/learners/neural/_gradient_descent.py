"""Any model, trained with any optax optimizer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxrisk._numerics.masked import ratio, weighted_sum
from jaxrisk._pytree import Tree, choose, pytree, static, take
from jaxrisk.data._labels import Target
from jaxrisk.data._options import function, whole_number
from jaxrisk.learners._early_stopping import EarlyStopping
from jaxrisk.learners._epochs import as_carry
from jaxrisk.learners._model import is_float, unwrapped
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners.neural._training import Rows, Schedule, checked_stopping, most_rows
from jaxrisk.losses._measure import Loss, as_measure
from jaxrisk.plans._random import seed_of, shuffled, stream_of


def _trainable(params: Tree) -> Tree:
    """The floating leaves, in the user's own structure, which optax's masks and labels refer to."""
    return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, params)


def _merged(trainable: Tree, params: Tree) -> Tree:
    new = iter(jax.tree.leaves(trainable))
    return jax.tree.map(lambda leaf: next(new) if is_float(leaf) else leaf, params)


def _pair(value: Any, what: str) -> tuple[Tree, Tree]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"With stateful=True, {what}, but it returned a {type(value).__name__}.")
    return value[0], value[1]


@pytree
class GradientDescent(BaseLearner):
    init: Callable[..., Tree]
    apply: Callable[..., Tree]
    loss: Loss
    early_stopping: EarlyStopping | None
    optimizer: optax.GradientTransformation = static()
    epochs: int = static()
    batch_size: int | None = static()
    stateful: bool = static()

    @property
    def _target(self) -> Target:
        return Target(own=True)

    def _parts(self, model: Tree) -> tuple[Tree, Tree]:
        model = unwrapped(model)
        return _pair(model, "init must return (params, state)") if self.stateful else (model, None)

    def _model(self, params: Tree, state: Tree) -> Tree:
        return as_carry((params, state) if self.stateful else params)

    def _applied(self, params: Tree, state: Tree, x: Tree, key: jax.Array, training: bool) -> tuple[Tree, Tree]:
        if not self.stateful:
            return self.apply(params, x), None
        return _pair(self.apply(params, state, x, key, training), "apply must return (out, state)")

    def _predict(self, model: Tree, x: Tree) -> Tree:
        return self._applied(*self._parts(model), x, jax.random.key(0), False)[0]

    def _step(self, carry: tuple[Tree, Tree], x: Tree, y: Tree, row_weight: jax.Array, key: jax.Array) -> Tree:
        (params, state), optimizer_state = self._parts(carry[0]), carry[1]

        def objective(trainable: Tree) -> tuple[jax.Array, Tree]:
            out, new = self._applied(_merged(trainable, params), state, x, key, True)
            return weighted_sum(self.loss(out, y), row_weight), as_carry(new)

        trainable = _trainable(params)
        (value, new), grad = jax.value_and_grad(objective, has_aux=True)(trainable)
        # Line searches, as in L-BFGS, need the objective itself.
        updates, optimizer_state = optax.with_extra_args_support(self.optimizer).update(
            grad, optimizer_state, trainable, value=value, grad=grad, value_fn=lambda at: objective(at)[0]
        )
        return self._model(_merged(optax.apply_updates(trainable, updates), params), unwrapped(new)), optimizer_state

    def _train(self, state: None, key: jax.Array, sample: Sample) -> Fit:
        init_key, split_key, order_key, noise_key = jax.random.split(key, 4)
        schedule, size = Schedule.of(split_key, sample, self.epochs, self.early_stopping), most_rows(sample)
        rows, seed = Rows.of(schedule.weight, size), seed_of(order_key)
        x, y = take((sample.x, sample.y), rows.numbers)
        # Relative to the mean over all rows: a batch's own mean would cancel the weights of a small batch.
        weight = ratio(rows.weight * rows.total, rows.weight.sum(), 0)
        count, width = jnp.maximum(rows.total, 1), self.batch_size or size

        def whole_epoch(carry: Tree, epoch: jax.Array) -> Tree:
            return self._step(carry, x, y, weight / count, jax.random.fold_in(noise_key, epoch))

        def epoch_in_batches(carry: Tree, epoch: jax.Array) -> Tree:
            steps = -(-size // width)
            place = jnp.arange(steps * width, dtype=jnp.int32).reshape(steps, width)
            order = shuffled(stream_of(seed, epoch), place % count, count)

            def step(carry: Tree, batch: tuple[jax.Array, ...]) -> tuple[Tree, None]:
                chosen, real, number = batch
                row_weight = jnp.where(real, weight[chosen], 0) / jnp.maximum(real.sum(), 1)
                step_key = jax.random.fold_in(jax.random.fold_in(noise_key, epoch), number)
                index = rows.numbers[chosen]
                new = self._step(carry, take(sample.x, index), take(sample.y, index), row_weight, step_key)
                return choose(real[0], new, carry), None

            return lax.scan(step, carry, (order, place < count, jnp.arange(steps)))[0]

        model = as_carry(self.init(init_key, x))
        params, buffers = self._parts(model)
        if not jax.tree.leaves(_trainable(params)):
            raise ValueError(f"init must return floating-point parameters to train, but returned {params!r}.")
        model, info = schedule.run(
            whole_epoch if width >= size else epoch_in_batches,
            lambda model, x, y: self.loss(self._predict(model, x), y),
            (self._model(params, buffers), self.optimizer.init(_trainable(params))),
        )
        return Fit(model, self._predict(model, sample.x), info)


def gradient_descent(
    init: Callable[..., Tree],
    apply: Callable[..., Tree],
    *,
    loss: Callable[..., jax.Array],
    optimizer: optax.GradientTransformation,
    epochs: int,
    batch_size: int | None = None,
    early_stopping: EarlyStopping | None = None,
    stateful: bool = False,
) -> BaseLearner:
    """Minimise the weighted mean of `loss(apply(params, x), y)`, from a fresh `init` in each replicate.

    In training, `init` and `apply` see training rows only, padded with repeats of weight 0. Floating arrays
    in `params` are trained and other leaves pass through, so a whole Equinox module will do.

    Args:
        init, apply: `init(key, x) -> params` and `apply(params, x) -> prediction`.
        loss: one differentiable value for each row.
        optimizer: make it once: two calls of `optax.adam(0.1)` differ, and each compiles anew.
        epochs: how often each training row is visited; with `early_stopping`, at most.
        batch_size: distinct rows in a step, reshuffled every epoch; None takes all.
        stateful: for dropout and BatchNorm: `init(key, x) -> (params, state)` and
            `apply(params, state, x, key, training) -> (prediction, state)`. The model is `(params, state)`.

    >>> from jaxrisk import losses
    >>> line = gradient_descent(lambda key, x: 0.0, lambda slope, x: slope * x,
    ...                         loss=losses.squared, optimizer=optax.sgd(0.1), epochs=30)
    >>> round(float(line.fit(jax.random.key(0), [1.0, 2.0], [3.0, 6.0])), 3)
    3.0
    """
    init, apply = function(init, "init", "init(key, x)"), function(apply, "apply", "apply(params, x)")
    measure = as_measure(loss)
    if not isinstance(measure, Loss) or not measure._traits.has_gradient:
        raise ValueError(
            "The training loss needs a value and a gradient for each row, such as losses.log_loss or "
            "losses.squared. Give zero_one, or a score, to the estimator's loss= instead."
        )
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer must come from optax, as optax.adam(1e-3) does, but it is {optimizer!r}.")
    return GradientDescent(
        init,
        apply,
        measure,
        checked_stopping(early_stopping),
        optimizer,
        whole_number(epochs, "epochs"),
        None if batch_size is None else whole_number(batch_size, "batch_size"),
        bool(stateful),
    )
