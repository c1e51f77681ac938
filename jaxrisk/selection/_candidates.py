"""Candidates without their names, stacked into families that share one compiled program."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._inputs.labels import Target
from jaxrisk._pytree import Tree, is_traced, pytree, replace, static, take
from jaxrisk.engine._batch import Output
from jaxrisk.engine._loop import replicate
from jaxrisk.engine._run import Run, check_run
from jaxrisk.learners._base import BaseLearner, Fit, Sample, checked_learner

Names = tuple[Any, ...]

_SHARED_BYTES = 2**28  # The most shared work that is held for all members of a family at once.


@pytree
class Family:
    """Learners that differ only in their leaves, which are stacked if there are several."""

    learners: BaseLearner
    places: tuple[int, ...] = static()  # Among all candidates.

    def __len__(self) -> int:
        return len(self.places)

    def member(self, index: Any) -> BaseLearner:
        return take(self.learners, index) if len(self) > 1 else self.learners

    def find(self, place: jax.Array) -> tuple[jax.Array, BaseLearner]:
        """Whether that candidate belongs here, and the candidate if so; else some other member."""
        matches = np.array(self.places) == place
        return matches.any(), self.member(jnp.argmax(matches))

    def map(self, fn: Callable[..., Tree], *stacks: Tree) -> Tree:
        """`fn(member, *entries)` stacked, one member at a time."""
        return lax.map(lambda row: fn(self.member(row[0]), *row[1:]), (jnp.arange(len(self)), *stacks))


def _stacked(leaves: tuple[Any, ...]) -> Any:
    on_device = is_traced(leaves) or jnp.issubdtype(getattr(leaves[0], "dtype", float), jax.dtypes.prng_key)
    return jnp.stack(leaves) if on_device else np.array(leaves)


@pytree
class Candidates:
    families: tuple[Family, ...]
    target: Target = static()

    @staticmethod
    def of(candidates: Any) -> tuple["Candidates", Names]:
        if not isinstance(candidates, Mapping) or not candidates:
            raise ValueError(
                "candidates must be a dict of name to learner, such as jaxrisk.grid(learners.ridge, "
                f"alpha=[1, 10]), but it is {candidates!r}."
            )
        kinds: dict[Any, dict[int, list[Any]]] = {}
        for place, (name, learner) in enumerate(candidates.items()):
            leaves, structure = jax.tree.flatten(checked_learner(learner, f"candidates[{name!r}]"))
            types = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
            kinds.setdefault((structure, types), {})[place] = leaves
        families = []
        for (structure, _), members in kinds.items():
            columns = zip(*members.values(), strict=True)
            leaves = [_stacked(column) if len(members) > 1 else column[0] for column in columns]
            families.append(Family(structure.unflatten(leaves), tuple(members)))
        target = Target.common([family.learners._target for family in families])
        return Candidates(tuple(families), target), tuple(candidates)

    def __len__(self) -> int:
        return sum(map(len, self.families))

    def member(self, place: int) -> BaseLearner:
        family = next(family for family in self.families if place in family.places)
        return family.member(family.places.index(place))

    def each(
        self, fn: Callable[[BaseLearner, Tree, Run], Tree], context: Tree, run: Run, singly: bool = False
    ) -> list[Tree]:
        """`fn(candidate, context, run)` for all candidates, as parts for `joined`. `fn` must be module-level."""
        check_run(run)
        # A family spreads its members over the devices, and a given batch size is for each member's replicates.
        outer = replace(run, batch_size=run.batch_size and len(run.devices or [None]))
        if singly and jax.default_backend() == "cpu":
            # Within a replicate the batch is full already, and members would wait for the slowest to converge.
            outer = Run(batch_size=1)
        inner = Run(batch_size=run.batch_size)
        return [
            replicate(_member, (jax.tree_util.Partial(fn), family, context, inner), len(family), outer).kept
            if len(family) > 1
            else fn(family.learners, context, run)
            for family in self.families
        ]

    def joined(self, parts: list[Tree]) -> Tree:
        """The parts from `each` as one tree, with the candidates along the first axis."""
        return self.in_order(
            [
                part if len(family) > 1 else jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], part)
                for family, part in zip(self.families, parts, strict=True)
            ]
        )

    def in_order(self, stacks: list[Tree]) -> Tree:
        """One stack for each family as one for all candidates."""
        if len(stacks) == 1:
            return stacks[0]
        check_alike([jax.tree.map(lambda leaf: leaf[0], getattr(s, "predictions", s)) for s in stacks])
        order = np.argsort(np.concatenate([family.places for family in self.families]))
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[order], *stacks)

    def share(self, key: jax.Array, sample: Sample) -> tuple[Tree, ...]:
        """Every candidate's shared work on all rows, for `sharing`; None for a family where it is too large."""

        def of_family(family: Family) -> Tree:
            if len(family) == 1:
                return family.learners._share(key, sample)
            work = family.map(lambda learner: learner._share(key, sample))
            size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(work))
            return work if size <= _SHARED_BYTES else None

        return tuple(map(of_family, self.families))

    def sharing(self, shared: tuple[Tree, ...] | None) -> "Candidates":
        """Candidates whose resampling within a replicate reuses the work that `share` did for all."""
        if shared is None:
            return self
        families = (
            family if work is None else replace(family, learners=Sharing(family.learners, work))
            for family, work in zip(self.families, shared, strict=True)
        )
        return replace(self, families=tuple(families))


def _member(context: tuple[Callable[..., Tree], Family, Tree, Run], index: jax.Array) -> Output:
    fn, family, own, run = context
    return Output(kept=fn(family.member(index), own, run))


@pytree
class Sharing(BaseLearner):
    """A learner whose shared work was done beforehand, on these rows and more."""

    learner: BaseLearner
    shared: Tree

    @property
    def _target(self) -> Target:
        return self.learner._target

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self.learner._fit(key, sample)

    def _train(self, shared: None, key: jax.Array, sample: Sample) -> Fit:
        return self.learner._train(self.shared, key, sample)


def check_alike(predictions: list[Tree]) -> None:
    shapes = [[leaf.shape for leaf in jax.tree.leaves(tree)] for tree in predictions]
    for other in shapes:
        if other != shapes[0]:
            raise ValueError(
                "The candidates' predictions differ in shape. Make all predict alike, for example scores of "
                f"shape (rows, classes): got {shapes[0]} and {other}."
            )


def by_name(names: Names, values: jax.Array) -> OrderedDict[Any, Any]:
    """Candidates lie along the last axis, so that this also serves a vmapped result."""
    columns = jnp.moveaxis(values, -1, 0) if is_traced(values) else np.moveaxis(np.asarray(values), -1, 0)
    return OrderedDict(zip(names, columns, strict=True))


def concrete_index(index: jax.Array, what: str) -> int:
    if is_traced(index) or np.ndim(index):
        raise ValueError(f"Under jit or vmap there is no single winner, so no {what}. Use the winner's index.")
    return int(index)
