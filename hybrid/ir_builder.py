"""TVM's `ir_builder`: statements written with `with` blocks."""

from hybrid.frontends import stored as _stored  # noqa: F401 (it lets the nodes be pickled)
from hybrid.frontends.builder import BufferVar, IRBuilder, create

__all__ = ["BufferVar", "IRBuilder", "create"]
