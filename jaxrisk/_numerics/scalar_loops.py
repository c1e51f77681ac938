"""Single entries of arrays, for loops over rows on CPU.

XLA runs each operation of a loop as a kernel of its own, at about 50 ns each. But it compiles a loop whole if a turn
moves under a kilobyte, and then the turn takes 2 ns. Ordinary indexing, and any view of a large array, count against
that kilobyte. These do not. Their places must lie within the array.
"""

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike


def entry(array: jax.Array, *places: ArrayLike) -> jax.Array:
    """`array[places]`."""
    rest = array.shape[len(places) :]
    starts = [lax.convert_element_type(place, np.uint32) for place in places] + [np.uint32(0)] * len(rest)
    return lax.dynamic_slice(array, starts, (1,) * len(places) + rest).reshape(rest)


def with_entry(array: jax.Array, place: ArrayLike, value: jax.Array) -> jax.Array:
    """`array.at[place].set(value)`."""
    return lax.dynamic_update_index_in_dim(array, value, lax.convert_element_type(place, np.uint32), 0)
