"""Candidates without their names, stacked into families that share one compiled program."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxrisk._pytree import Count, Tree, byte_count, is_key, is_traced, pytree, replace, static, take
from jaxrisk.data._labels import Target
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Output
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._model import is_array
from jaxrisk.learners._protocol import shared_work
from jaxrisk.learners._sample import Sample

Names = tuple[Any, ...]
States = tuple[Tree, ...] | None  # The shared work of each family.

_SHARED_BYTES = 2**28  # The most shared work that is held for all members of a family at once.


@pytree
class Family:
    """Learners that differ only in their leaves, which are stacked if there are several."""

    learners: BaseLearner
    places: tuple[int, ...] = static()  # Among all candidates.

    def __len__(self) -> int:
        return len(self.places)

    def pick(self, stack: Tree, index: Count) -> Tree:
        """One member's entry in what is stacked as `learners` is."""
        return take(stack, index) if len(self) > 1 else stack

    def member(self, index: Count) -> BaseLearner:
        return self.pick(self.learners, index)

    def on_host(self, index: int) -> BaseLearner:
        """A member of several, without a program to fetch it."""
        return jax.tree.map(itemgetter(index), self.learners)

    def find(self, place: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whether that candidate belongs here, and its index if so; else that of some other member."""
        matches = np.array(self.places) == place
        return matches.any(), jnp.argmax(matches)

    def map(self, fn: Callable[[BaseLearner, jax.Array], Tree]) -> Tree:
        """`fn(member, index)` stacked, one member at a time."""
        return lax.map(lambda index: fn(self.member(index), index), jnp.arange(len(self)))

    def shared_work(self, key: jax.Array, sample: Sample) -> Tree:
        """The members' shared work, or None if it is too large."""
        if len(self) == 1:
            return shared_work(self.learners, key, sample).state
        states = self.map(lambda learner, _: shared_work(learner, key, sample).state)
        return states if byte_count(states) <= _SHARED_BYTES else None


def _stacked(leaves: tuple[Any, ...]) -> Any:
    on_device = is_traced(leaves) or is_key(leaves[0])
    return jnp.stack(leaves) if on_device else np.array(leaves)


@pytree
class Candidates:
    families: tuple[Family, ...]
    target: Target = static()

    @staticmethod
    def of(candidates: Mapping[Any, LearnerLike]) -> tuple["Candidates", Names]:
        if not isinstance(candidates, Mapping) or not candidates:
            raise ValueError(
                "candidates must be a dict of name to learner, such as jaxrisk.grid(learners.ridge, "
                f"alpha=[1, 10]), but it is {candidates!r}."
            )
        kinds: dict[Any, dict[int, list[Any]]] = {}
        for place, (name, learner) in enumerate(candidates.items()):
            leaves, structure = jax.tree.flatten(checked_learner(learner, f"candidates[{name!r}]"))
            types = tuple([(leaf.shape, leaf.dtype) if is_array(leaf) else type(leaf) for leaf in leaves])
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

    @property
    def kinds(self) -> list[BaseLearner]:
        """The first member of each family."""
        return [jax.tree.map(lambda leaf: leaf[0], f.learners) if len(f) > 1 else f.learners for f in self.families]

    def member(self, place: int) -> BaseLearner:
        family = next(family for family in self.families if place in family.places)
        return family.member(family.places.index(place))

    def shared_work(self, key: jax.Array, sample: Sample) -> States:
        states = tuple(family.shared_work(key, sample) for family in self.families)
        return None if all(state is None for state in states) else states

    def with_states(self, states: States) -> Iterator[tuple[Family, Tree]]:
        return zip(self.families, states or [None] * len(self.families), strict=True)

    def each(
        self,
        fn: Callable[[BaseLearner, Tree, Run], Tree],
        run: Run,
        states: States = None,
        members: Run | None = None,
        of_members: Callable[[BaseLearner, Tree, Run], Tree] | None = None,
        one_by_one: bool = False,
    ) -> list[Tree]:
        """`fn(candidate, state, run)` for all candidates, as parts for `joined`. `fn` is a callable pytree.

        A batch of a family's `members` is run so, and takes `of_members` in place of `fn`.
        """
        # A family spreads its members over the devices, and a given batch size is for each member's replicates.
        members = members or replace(run, batch_size=run.batch_size and len(run.devices or [None]))

        def of_family(family: Family, state: Tree) -> Tree:
            if len(family) == 1:
                return fn(family.learners, state, run)
            if one_by_one or run.checkpoint is not None:  # Only so are each candidate's replicates saved.
                each = [fn(family.on_host(index), None, run) for index in range(len(family))]
                return jax.tree.map(lambda *leaves: (jnp if is_traced(leaves) else np).stack(leaves), *each)
            return replicate(
                Partial(_member, of_members or fn, family, state, Run(run.batch_size)), len(family), members
            ).kept

        return [of_family(family, state) for family, state in self.with_states(states)]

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
        check_alike([jax.tree.map(lambda leaf: leaf[0], stack) for stack in stacks])
        order = np.argsort(np.concatenate([family.places for family in self.families]))
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[order], *stacks)


def _member(fn: Callable[..., Tree], family: Family, state: Tree, run: Run, index: jax.Array) -> Output:
    return Output(kept=fn(family.member(index), family.pick(state, index), run))


def check_alike(predictions: list[Tree]) -> None:
    shapes = [[leaf.shape for leaf in jax.tree.leaves(tree)] for tree in predictions]
    for other in shapes:
        if other != shapes[0]:
            ours, theirs = next((a, b) for a, b in zip_longest(shapes[0], other) if a != b)
            raise ValueError(
                "The candidates' predictions differ in shape. Make all predict alike, for example scores of "
                f"shape (rows, classes): got {ours} and {theirs}."
            )


def by_name(names: Names, values: jax.Array) -> OrderedDict[Any, Any]:
    """Candidates lie along the last axis, so that this also serves a vmapped result."""
    columns = jnp.moveaxis(values, -1, 0) if is_traced(values) else np.moveaxis(np.asarray(values), -1, 0)
    return OrderedDict(zip(names, columns, strict=True))


def concrete_index(index: jax.Array, what: str) -> int:
    if is_traced(index) or np.ndim(index):
        raise ValueError(f"Under jit or vmap there is no single winner, so no {what}. Use the winner's index.")
    return int(index)
