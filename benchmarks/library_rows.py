"""The calls of the array library that are checked against NumPy and timed beside it.

Each line of a file in tests/array/rows is an expression, or a tuple of them, with any `FLAGS` after a `#`. It may use:

    x, y   arrays of one shape, of rank 1 to 3         a, b   matrices of one shape
    z      the same shape in another dtype             s      a positive definite matrix
    m      a mask of that shape                        i      indices into v, with repeats
    v, u   vectors of one length                       axis   one of x's
    w      a vector of another length                  k, n   an int from -3 to 3, and one from 0 to 4
"""

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import hybrid

FOLDER = Path(__file__).parents[1] / "tests" / "array" / "rows"
NAMES = ("x", "y", "z", "m", "v", "u", "w", "a", "b", "s", "i", "axis", "k", "n")
FLAGS = {
    "floats": "only these dtypes",
    "integers": "only these dtypes",
    "complex": "these dtypes too",
    "finite": "no NaN or infinity",
    "filled": "no empty array",
    "exact": "the bits are NumPy's",
    "random": "only the dtype and the shape are",
    "view": "NumPy gives a view",
    "writes": "it changes an argument",
    "numpy": "on Tensors it is left to NumPy",
    "nograd": "its gradient is not checked",
    "untimed": "it is no benchmark",
}
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Row:
    table: str
    text: str
    flags: frozenset[str]

    @property
    def parameters(self) -> list[str]:
        used = {node.id for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.Name)}
        return [name for name in NAMES if name in used]

    @property
    def source(self) -> str:
        return f"import cmath\n\ndef row({', '.join(self.parameters)}):\n    return {self.text}\n"

    def function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = {"np": np, "math": math, "hybrid": hybrid}
        exec(self.source, scope)
        return scope["row"]

    def items(self) -> list["Row"]:
        """A row for each expression of a tuple."""
        tree = ast.parse(self.text, mode="eval").body
        return [
            replace(self, text=ast.unparse(each)) for each in (tree.elts if isinstance(tree, ast.Tuple) else [tree])
        ]


def rows() -> list[Row]:
    found = []
    for path in sorted(FOLDER.glob("*.txt")):
        for line in path.read_text().splitlines():
            text, _, comment = line.partition("#")
            if text.strip():
                if unknown := set(comment.split()) - FLAGS.keys():
                    raise ValueError(f"{path.name} has the unknown flags {unknown}")
                found.append(Row(path.stem, text.strip(), frozenset(comment.split())))
    return found


@dataclass(frozen=True)
class Shapes:
    """Those of x, v, w, a, s and i."""

    array: Shape
    vector: int
    other: int
    matrix: Shape
    square: int
    indices: int


def arguments(
    row: Row,
    shapes: Shapes,
    dtype: str,
    values: Callable[[Shape, str], Any],
    generator: np.random.Generator,
    **given: Any,
) -> list[Any]:
    """`values` makes an array of a shape and dtype. `given` has the numbers, and `other`, which is z's dtype."""

    def positive_definite() -> Any:
        count = shapes.square
        noise = generator.uniform(0, 1 if np.dtype(dtype).kind in "fc" else 2, (count, count))
        return (noise + noise.T + np.eye(count) * 4 * count).astype(dtype)

    plain = {"x": shapes.array, "y": shapes.array, "a": shapes.matrix, "b": shapes.matrix}
    plain |= {"v": (shapes.vector,), "u": (shapes.vector,), "w": (shapes.other,)}
    special = {
        "z": lambda: values(shapes.array, given["other"]),
        "m": lambda: generator.random(shapes.array) < 0.5,
        "s": positive_definite,
        "i": lambda: generator.integers(0, max(shapes.vector, 1), shapes.indices if shapes.vector else 0),
    }
    return [
        values(plain[name], dtype) if name in plain else special[name]() if name in special else given[name]
        for name in row.parameters
    ]
