"""The building blocks of models, under MindSpore's module name."""

from hybrid.model.cell import Cell

__all__ = ["Cell"]
