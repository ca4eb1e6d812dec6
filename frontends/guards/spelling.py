"""The names by which a function's code can get at objects."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_LOADS = (*_GLOBAL_LOADS, *_CELL_LOADS, *_ATTRIBUTE_LOADS)
_ADDERS = ("append", "extend")


class Spelling(NamedTuple):
    names: frozenset[str]  # all but those of cells, and with the words in strings
    global_names: frozenset[str]
    cell_names: frozenset[str]


@lru_cache(maxsize=4096)
def spelling(code: CodeType, only_consulted: bool) -> Spelling:
    """With `only_consulted`, leaves out what the code merely updates, as in `calls += 1` and `log.append(x)`."""
    loads: list[dis.Instruction] = []
    names: set[str] = set()
    for each in _with_inner(code):
        instructions = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        updates = _updates(instructions) if only_consulted else set()
        loads += (step for step in instructions if step.opname in _LOADS and step.offset not in updates)
        words = (word for item in each.co_consts for word in (item if isinstance(item, tuple) else (item,)))
        names.update(word for word in words if isinstance(word, str) and word.isidentifier())
        names.update(() if only_consulted else each.co_names)

    def loaded_by(*opnames: str) -> frozenset[str]:
        return frozenset(step.argval for step in loads if step.opname in opnames)

    cell_names = loaded_by(*_CELL_LOADS) if only_consulted else frozenset(code.co_freevars)
    return Spelling(loaded_by(*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS) | names, loaded_by(*_GLOBAL_LOADS), cell_names)


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _updates(instructions: Sequence[dis.Instruction]) -> set[int]:
    """The offsets of the loads whose values are only changed. Positions in the source show what a store belongs to."""
    offsets = set()
    loads: dict[tuple[int | None, int | None], dis.Instruction] = {}  # the last to start at each line and column
    for previous, step in pairwise(instructions):
        if previous.opname in _LOADS and previous.positions and previous.positions.col_offset is not None:
            loads[previous.positions.lineno, previous.positions.col_offset] = previous
        if step.opname in _ATTRIBUTE_LOADS and step.argval in _ADDERS:
            offsets.add(previous.offset)
        elif step.opname.startswith(("STORE_", "CALL")) and step.positions:
            load = loads.pop((step.positions.lineno, step.positions.col_offset), None)
            if load and (load.positions == step.positions or step.opname == "STORE_SUBSCR"):
                offsets.add(load.offset)
    return offsets
