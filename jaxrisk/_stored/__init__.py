"""Pickles that say what they hold. The only name of this package in one is `jaxrisk._stored.restore`."""

import copyreg
from functools import partial
from typing import Any

from jaxrisk._stored._kinds import KINDS
from jaxrisk._stored._migrations import register_old_pickles
from jaxrisk._stored._states import from_state, state_of

VERSION = 3  # Versions 1 and 2 named classes by their modules.


def restore(name: str, version: int, state: dict[str, Any]) -> Any:
    if version > VERSION:
        raise ValueError(f"This {name} was stored in format {version}, by a later jaxrisk. Upgrade to open it.")
    return from_state(KINDS[name], state)


def _reduced(name: str, value: Any) -> tuple[Any, ...]:
    return restore, (name, VERSION, state_of(value))


def register() -> None:
    for name, kind in KINDS.items():
        copyreg.pickle(kind, partial(_reduced, name))
    register_old_pickles()
