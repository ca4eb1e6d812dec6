"""What transformations give. It is kept apart from them, so that reading one from the disk cache loads none of them."""

from dataclasses import dataclass

from hybrid.errors import Span
from hybrid.ir import nodes as ir


@dataclass(frozen=True)
class Backward:
    """`program` takes the forward inputs as they were before the call, the `reused` outputs, and the cotangents.

    It gives the gradients, and writes none of its inputs. Its scalars and sizes are those of the forward program.
    """

    program: ir.Program
    reused: tuple[ir.Buffer, ...]


@dataclass(frozen=True, slots=True)
class RecomputedSpan(Span):
    """Of a forward loop that a backward pass runs again."""


@dataclass(frozen=True, slots=True)
class AdjointSpan(Span):
    """Of a backward pass, or a loop of one that takes cotangents back through the forward loop."""
