"""A fully connected network, with scikit-learn's objective.

All replicates walk through all rows in one order, each with its own weights, so a batch of them multiplies by
the first layer in one product. Arrays keep rows last: under `vmap` no product then needs a transpose.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics import memory
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio, weighted_sum
from jaxrisk._pytree import Tree, choose, pytree, static
from jaxrisk.data._arrays import columns, float_type
from jaxrisk.data._labels import Classes, Target
from jaxrisk.data._options import hyperparameter, one_of, whole_number
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._early_stopping import EarlyStopping
from jaxrisk.learners._protocol import Fit, Shared
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._rows import copies
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.neural._training import Schedule, checked_epochs, checked_stopping
from jaxrisk.plans._random import bits, seed_of, shuffled, stream_of, uniform

_ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh, "logistic": jax.nn.sigmoid, "identity": jax.nn.identity}
_EPS_ROOT = 1e-16  # Without it, the derivative of Adam's step is NaN wherever a gradient is 0.

Layers = list[tuple[jax.Array, jax.Array]]  # Matrices of shape (outputs, inputs), and intercepts.


class Network(NamedTuple):
    """For each layer, coefficients of shape `(inputs, outputs)` and intercepts. The last is shaped like `y`."""

    coefs: list[jax.Array]
    intercepts: list[jax.Array]


def _seed_of_order(key: jax.Array) -> jax.Array:
    """Of the rows in each epoch."""
    return seed_of(jax.random.fold_in(key, 2))


@pytree
class MLP(BaseLearner):
    learning_rate: jax.Array
    alpha: jax.Array
    early_stopping: EarlyStopping | None
    hidden: tuple[int, ...] = static()
    classes: Target = static()
    activation: str | Callable[[jax.Array], jax.Array] = static()  # By name if it has one, since relu does not pickle.
    epochs: int = static()
    batch_size: int | None = static()
    history: bool = static(default=False)

    @property
    def _target(self) -> Target:
        return self.classes

    @property
    def _activation(self) -> Callable[[jax.Array], jax.Array]:
        return _ACTIVATIONS[self.activation] if isinstance(self.activation, str) else self.activation

    def _initial(self, key: jax.Array, inputs: int, outputs: int) -> Layers:
        count = sum((before + 1) * after for before, after in pairwise((inputs, *self.hidden, outputs)))
        # Four bytes each for a parameter, its gradient and Adam's two moments.
        memory.require(16 * count, f"A network of {count:,} parameters", "Use fewer hidden units.")
        seed = seed_of(key)
        layers = []
        for number, (before, after) in enumerate(pairwise((inputs, *self.hidden, outputs))):
            bound = math.sqrt((2 if self._activation is jax.nn.sigmoid else 6) / (before + after))
            words = bits(stream_of(seed, jnp.int32(number)), jnp.arange(after * (before + 1)))
            values = bound * (2 * uniform(words).astype(float_type()) - 1)
            layers.append((values[after:].reshape(after, before), values[:after]))
        return layers

    def _outputs(self, layers: Layers, x: jax.Array) -> jax.Array:
        z = x.T
        for number, (matrix, intercept) in enumerate(layers):
            z = dot(matrix, self._activation(z) if number else z) + intercept[:, None]
        return z

    def _losses(self, layers: Layers, x: Tree, y: jax.Array) -> jax.Array:
        z = self._outputs(layers, columns(x))
        if self.classes.classes is None:
            return jnp.sum((z - columns(y).T) ** 2, axis=0) / 2
        if len(z) == 1:
            return jax.nn.softplus((1 - 2 * y) * z[0])
        return -jnp.sum(jnp.where(jnp.arange(len(z))[:, None] == y, jax.nn.log_softmax(z, axis=0), 0), axis=0)

    def _predict(self, model: Network, x: Tree) -> jax.Array:
        layers = [(c.reshape(len(c), -1).T, b.ravel()) for c, b in zip(*model, strict=True)]
        x = columns(x)
        if x.shape[1] != len(model.coefs[0]):
            raise ValueError(f"x has {x.shape[1]} features, but the model has {len(model.coefs[0])}.")
        z = self._outputs(layers, x).T.reshape(len(x), *model.intercepts[-1].shape)
        return jnp.concatenate([0 * z, z], axis=1) if self.classes.classes == 2 else z

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        return Shared(_seed_of_order(key))

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate(_seed_of_order(key), key, sample)

    def _fit_replicate(self, seed: jax.Array, key: jax.Array, sample: Sample) -> Fit:
        init_key, split_key = jax.random.split(key)
        schedule = Schedule.of(split_key, sample, self.epochs, self.early_stopping)
        x = sample.features
        weight = schedule.weight
        classes = self.classes.classes
        y = sample.y if classes else target_array(sample.y)
        shape = y.shape[1:] if classes is None else (1 if classes == 2 else classes,)
        n = len(x)
        most = self.batch_size or len(x)
        # The rows are cut into equal windows. A replicate with fewer rows adds up the gradients of several,
        # so that it takes as many steps as it would on those rows alone.
        windows = -(-n // most)
        fewest = 0 if sample.outer.sizes is None or self.early_stopping else min(sample.outer.sizes)
        always = windows == 1 or -(-fewest // most) >= windows
        rows = jnp.clip(copies(sample, weight).sum(), 1, n)
        steps = windows if always else -(-rows // most)
        scale = ratio(jnp.asarray(steps), weight.sum(), 0)
        optimizer = optax.scale_by_adam(eps_root=_EPS_ROOT)

        def window(carry: Tree, batch: tuple[jax.Array, ...]) -> tuple[Tree, None]:
            (layers, optimizer_state), pending = carry
            index, real, closes = batch
            row_weight = jnp.where(real, weight[index], 0) * scale
            grad = jax.grad(lambda at: weighted_sum(self._losses(at, x[index], y[index]), row_weight))(layers)
            grad = grad if always else jax.tree.map(jnp.add, grad, pending)
            penalised = [(g + self.alpha * scale * m, h) for (g, h), (m, _) in zip(grad, layers, strict=True)]
            moves, optimizer_state = optimizer.update(penalised, optimizer_state)
            new = jax.tree.map(lambda at, move: at - self.learning_rate * move, layers, moves), optimizer_state
            if always:
                return (new, None), None
            return choose(closes, (new, jax.tree.map(jnp.zeros_like, grad)), (carry[0], grad)), None

        def epoch(start: Tree, number: jax.Array) -> Tree:
            place = jnp.arange(windows * -(-n // windows), dtype=jnp.int32).reshape(-1, windows).T
            order = place if windows == 1 else shuffled(stream_of(seed, number), place % n, n)
            done = jnp.floor(jnp.arange(windows + 1) / windows * steps + 0.5 / windows).at[-1].set(steps)
            pending = None if always else jax.tree.map(jnp.zeros_like, start[0])
            return lax.scan(window, (start, pending), (order, place < n, jnp.diff(done) > 0))[0][0]

        layers = self._initial(init_key, x.shape[1], math.prod(shape))
        layers, info = schedule.run(epoch, self._losses, (layers, optimizer.init(layers)), self.history)
        *inner, (matrix, intercept) = layers
        model = Network(
            [m.T for m, _ in inner] + [matrix.T.reshape(-1, *shape)],
            [b for _, b in inner] + [intercept.reshape(shape)],
        )
        return Fit(model, self._predict(model, sample.x), info)


def mlp(
    hidden: int | Sequence[int] = (64,),
    *,
    classes: Classes | None = None,
    activation: Callable[[jax.Array], jax.Array] | Literal["relu", "tanh", "logistic", "identity"] = jax.nn.relu,
    learning_rate: ArrayLike = 1e-3,
    alpha: ArrayLike = 1e-4,
    epochs: int = 200,
    batch_size: int | None = 200,
    early_stopping: EarlyStopping | None = None,
    history: bool = False,
) -> BaseLearner:
    """A fully connected network, trained with Adam.

    The initialisation and the objective are scikit-learn's: each step lowers a batch's summed log loss, or half its
    squared error, plus `alpha / 2` times the squared coefficients.

    Args:
        hidden: the units of each hidden layer.
        classes: their number, or their labels; None for regression.
        activation: a function, or "relu", "tanh", "logistic" or "identity".
        learning_rate: Adam's.
        alpha: the strength of the penalty.
        epochs: how often each training row is visited; with `early_stopping`, at most.
        batch_size: the rows in a step, at most; None takes all.
        early_stopping: an `EarlyStopping`.
        history: put the "train_loss" and the "validation_loss" after each epoch in `replicates.info`.

    Returns:
        A learner that predicts values or logits. Its model has `.coefs` and `.intercepts`, one for each layer.

    References:
        Kingma and Ba (2015), "Adam: a method for stochastic optimization".

    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> xor = mlp(16, classes=2, learning_rate=0.05)
    >>> xor.predict(xor.fit(jax.random.key(0), x, y), x).argmax(axis=1).tolist()
    [0, 1, 1, 0]
    """
    named = next((name for name, known in _ACTIVATIONS.items() if known is activation), activation)
    return MLP(
        hyperparameter(learning_rate, "learning_rate", positive=True),
        hyperparameter(alpha, "alpha"),
        checked_stopping(early_stopping),
        tuple(whole_number(units, "hidden") for units in (cast(Sequence, hidden) if np.ndim(hidden) else [hidden])),
        Target.of(classes),
        named if callable(named) else one_of(named, "activation", tuple(_ACTIVATIONS)),
        checked_epochs(epochs, early_stopping, history),
        None if batch_size is None else whole_number(batch_size, "batch_size"),
        one_of(history, "history", (False, True)),
    )
