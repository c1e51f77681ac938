"""How much memory there is, and the refusal of work that needs more."""

import os

from jaxrisk._numerics.modes import current_device


def capacity() -> int:
    """Bytes of memory on the device that does the work."""
    stats = current_device().memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else 2**35


def require(size: float, what: str, advice: str) -> None:
    if size > capacity():
        raise ValueError(
            f"{what} needs about {size / 1e9:,.1f} GB, but the device has {capacity() / 1e9:,.1f} GB. {advice}"
        )
