"""Cells that hold a sequence of others."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from hybrid.errors import CompileError
from hybrid.model.cell import Cell

_Layer = Callable[..., Any]  # a cell, or else an operator or kernel


class CellList(Cell):
    """A list of cells. Each is named by its position, or by its key if they were given as a dict."""

    def __init__(self, *cells: Any, auto_prefix: bool = True) -> None:
        given = cells[0] if len(cells) == 1 and not callable(cells[0]) and isinstance(cells[0], Iterable) else cells
        self._entries: list[tuple[str | None, _Layer]] = []
        for key, cell in given.items() if isinstance(given, dict) else ((None, cell) for cell in given):
            self._entries.append((key, self._checked(cell)))

    def _checked(self, cell: _Layer) -> _Layer:
        if not callable(cell) or isinstance(cell, type):
            remedy = "Give instances of Cell, such as `nn.ReLU()`."
            raise CompileError(f"a {type(self).__name__} cannot hold {cell!r}", remedy=remedy)
        return cell

    def _named_values(self) -> dict[str, Any]:
        held = {key or str(place): cell for place, (key, cell) in enumerate(self._entries)}
        return held | {name: value for name, value in vars(self).items() if name != "_entries"}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[_Layer]:
        return (cell for _, cell in self._entries)

    def __getitem__(self, place: int | slice) -> Any:
        return type(self)(list(self)[place]) if isinstance(place, slice) else self._entries[place][1]

    def __setitem__(self, place: int, cell: _Layer) -> None:
        self._entries[place] = self._entries[place][0], self._checked(cell)

    def __delitem__(self, place: int | slice) -> None:
        del self._entries[place]

    def insert(self, place: int, cell: _Layer) -> None:
        self._entries.insert(place, (None, self._checked(cell)))

    def append(self, cell: _Layer) -> Self:
        self.insert(len(self), cell)
        return self

    def extend(self, cells: Iterable[_Layer]) -> Self:
        for cell in list(cells):
            self.append(cell)
        return self

    __iadd__ = extend


class SequentialCell(CellList):
    """Gives each cell's result to the next."""

    def construct(self, x: Any) -> Any:
        for cell in self:
            x = cell(x)
        return x
