"""What trains in a user's model: floating arrays, and of a Flax NNX module its `Param`s alone."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.learners._model import is_float


def _nnx() -> Any:
    """None unless the user has imported it."""
    return sys.modules.get("flax.nnx")


def _is_module(node: object) -> bool:
    return _nnx() is not None and isinstance(node, _nnx().Module)


@pytree
class _Parted:
    """An NNX module as plain values, which a loop can carry."""

    graph: Any = static()
    params: Tree
    rest: Tree  # Batch statistics, random streams and whatever else a call may change.

    @staticmethod
    def of(module: Any) -> "_Parted":
        nnx = _nnx()
        return _Parted(*nnx.split(module, nnx.Param, ...))

    def module(self, training: bool) -> Any:
        module = _nnx().merge(self.graph, self.params, self.rest, copy=True)
        (module.train if training else module.eval)()
        return module

    def _as_written(self) -> Any:
        """What the user gets in its place."""
        return self.module(training=False)


def _is_parted(node: object) -> bool:
    return isinstance(node, _Parted)


def _of_parted(fn: Callable[..., Tree], plain: Callable[..., Tree], params: Tree, *others: Tree) -> Tree:
    return jax.tree.map(lambda a, *b: (fn if _is_parted(a) else plain)(a, *b), params, *others, is_leaf=_is_parted)


def _variables(module: Any) -> set[int]:
    return {id(node) for _, node in _nnx().iter_graph(module) if isinstance(node, _nnx().Param)}


def parted(params: Tree) -> Tree:
    each = [_variables(node) for node in jax.tree.leaves(params, is_leaf=_is_module) if _is_module(node)]
    if sum(map(len, each)) > len(set().union(*each)):
        raise ValueError(
            "Several NNX modules share a Param, which would be trained as two. Make them attributes of one nnx.Module."
        )
    return jax.tree.map(lambda node: _Parted.of(node) if _is_module(node) else node, params, is_leaf=_is_module)


def live(params: Tree, training: bool) -> Tree:
    """As the user's code takes them: with a fresh copy of each module, in that mode."""
    return _of_parted(lambda part: part.module(training), lambda leaf: leaf, params)


def finished(params: Tree) -> Tree:
    """As a fit hands them on. Flattening a module unties what it shares, so such a one stays parted to the end."""

    def module(part: _Parted) -> Any:
        whole = part.module(training=False)
        return part if len(jax.tree.leaves(whole)) > len(jax.tree.leaves(part)) else whole

    return _of_parted(module, lambda leaf: leaf, params)


def after_call(params: Tree, called: Tree) -> Tree:
    """With what a call has changed in the `live` modules, less anything that it has added."""

    def changed(part: _Parted, module: Any) -> _Parted:
        nnx = _nnx()
        old = {path for path, _ in _nnx().to_flat_state(part.rest)}
        return replace(part, rest=nnx.state(module, lambda path, _: path in old))

    return _of_parted(changed, lambda leaf, _: leaf, params, called)


def has_statistics(params: Tree) -> bool:
    """Whether a module holds floats that do not train, as BatchNorm does."""
    parts = filter(_is_parted, jax.tree.leaves(params, is_leaf=_is_parted))
    return any(map(is_float, jax.tree.leaves([part.rest for part in parts])))


def trainable(params: Tree) -> Tree:
    """In the user's own structure, which optax's masks and labels refer to."""
    return _of_parted(lambda part: trainable(part.params), lambda leaf: leaf if is_float(leaf) else None, params)


def merged(params: Tree, trained: Tree) -> Tree:
    """`params`, with these values of the `trainable` ones."""
    return _of_parted(
        lambda part, new: replace(part, params=merged(part.params, new)),
        lambda leaf, new: new if is_float(leaf) else leaf,
        params,
        trained,
    )
