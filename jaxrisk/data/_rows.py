"""What names a table's rows: a pandas index, which must agree between arguments, and columns of row numbers."""

import re
from typing import Any

import jax
import numpy as np

from jaxrisk._pytree import Tree, is_traced
from jaxrisk.data._arrays import is_array_like
from jaxrisk.data._frames import Table, are_same_labels, row_labels, unframed

# What pandas, Polars and R's readr call a first column without a heading.
_NO_NAME = re.compile(r"|Unnamed: 0(\.\d+)*|\.\.\.1")
_NUMBERS_ROWS = re.compile(
    r"(?i:index|level_\d|row[ _.]?(names?|nr|no|num|number|id|index)?|(.*[ _.])?id)|.*[a-z]I[Dd]"
)
_FEWEST = 10  # In fewer rows, any column may happen to have no value twice.


def indexes(**arguments: Tree) -> dict[str, np.ndarray]:
    """The row labels of every pandas object in these arguments."""
    return {
        name + jax.tree_util.keystr(path): labels
        for name, value in arguments.items()
        for path, part in jax.tree.leaves_with_path(value, is_leaf=is_array_like)
        if (labels := row_labels(part)) is not None
    }


def check_order(indexes: dict[str, np.ndarray]) -> None:
    """Rows are matched by position, which is in doubt if their labels differ. Lengths are checked elsewhere."""
    if not indexes:
        return
    (first, labels), *others = indexes.items()
    for name, other in others:
        if len(labels) == len(other) and not are_same_labels(labels, other):
            row = next((i for i, pair in enumerate(zip(labels, other, strict=True)) if len(set(map(str, pair))) > 1), 0)
            raise ValueError(
                f"The pandas indexes of {first} and {name} differ: row {row} is {labels[row]} in one and {other[row]} "
                f"in the other. Align them, as {name}.loc[{first}.index] does, or if the positions are right, pass "
                f"{name}.to_numpy()."
            )


def _counts_rows(name: str, column: Any) -> bool:
    """Whether a column has the name and the values of an id. R's `read.csv` calls a column without a heading "X"."""
    if is_traced(column) or not (name == "X" or _NUMBERS_ROWS.fullmatch(name)):
        return False
    values = np.asarray(unframed(column))
    if values.ndim != 1 or len(values) < _FEWEST or values.dtype.kind not in "iuf":
        return False
    if name == "X":
        return np.array_equal(values, np.arange(1, len(values) + 1))
    return bool(np.all(values == np.round(values))) and len(np.unique(values)) == len(values)


def check_row_numbers(table: Table) -> None:
    """Refuse them as a feature. In a file that is sorted by the outcome, they would give it away."""
    suspects = {name for name in table.names if isinstance(name, str)} if len(table.names) > 1 else set()
    suspects = {name for name in suspects if name == "X" or _NO_NAME.fullmatch(name) or _NUMBERS_ROWS.fullmatch(name)}
    for name, column in table.items() if suspects else ():
        if name in suspects and (_NO_NAME.fullmatch(str(name)) or _counts_rows(str(name), column)):
            raise ValueError(
                f"x[{name!r}] looks like row numbers or ids, which give the outcome away if the rows are sorted by it. "
                "Drop the column, or read the file with index_col=0. If it is a feature, give it another name."
            )
