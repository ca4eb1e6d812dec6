"""The operators of the model layer, under MindSpore's module name."""

from hybrid.model.primitive import UserDefined

__all__ = ["UserDefined"]
