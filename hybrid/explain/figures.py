"""Puts counts of work into words."""

from collections.abc import Iterator, Mapping

from hybrid.explain.work import Work
from hybrid.ir import nodes as ir

_SMALL = ("", " thousand", " million", " billion", " trillion")
_BYTES = (" bytes", " kB", " MB", " GB", " TB")
_PLAIN_NAMES = {"lesser": "min", "greater": "max", "pow_half": "sqrt"} | dict.fromkeys(
    ("lt", "le", "gt", "ge", "eq", "ne"), "compare"
)


def _scaled(number: float, units: tuple[str, ...]) -> str:
    rounded = float(f"{number:.3g}")
    power = next((power for power in range(len(units)) if rounded < 1000 ** (power + 1)), len(units) - 1)
    return f"{rounded / 1000**power:,g}{units[power]}"


def _amount(number: float) -> str:
    return f"{round(number):,}" if number < 10_000 else _scaled(number, _SMALL)


def _operations(count: int) -> str:
    return f"{_amount(count)} operation{'s' * (count != 1)}"


def size(count: int) -> str:
    return _scaled(count, _BYTES)


def brief(work: Work) -> str:
    """For the margin. It counts scratch tensors too."""
    if work.open_loop:
        return "its work depends on the data"
    moved = sum(max(work.read.get(each, 0), work.written.get(each, 0)) for each in work.read | work.written)
    if not work.operations.total():
        return f"no arithmetic, {'at most ' * work.is_most}{size(moved)} moved"
    return f"{'at most ' * work.is_most}{_operations(work.operations.total())}, {size(moved)} moved"


def totals(work: Work, program: ir.Program, names_tensors: bool) -> Iterator[str]:
    """What no schedule can avoid: the arithmetic, and the bytes of the arguments and results."""
    read = {buffer: count for buffer, count in work.read.items() if buffer in program.inputs}
    written = {buffer: count for buffer, count in work.written.items() if buffer in program.inputs + program.outputs}
    most = "at most " * (work.is_most or work.open_loop is not None)
    operations, moved = work.operations.total(), sum(read.values()) + sum(written.values())
    if work.open_loop:
        line = f" at line {work.open_loop.span.line}" if work.open_loop.span else ""
        yield f"arithmetic: unknown, because the data decide the length of the loop{line}"
    else:
        yield f"arithmetic: {most}{_operations(operations)} ({_mix(work)})" if operations else "arithmetic: none"
    traffic = (_traffic(counts, verb, names_tensors) for counts, verb in ((read, "read"), (written, "written")))
    yield f"memory: {most}{' and '.join(traffic)}, counting each cell once"
    if operations and moved and not work.open_loop:
        yield f"operations for each byte: {operations / moved:,.{0 if operations > 100 * moved else 2}f}"


def _mix(work: Work) -> str:
    counts: dict[str, int] = {}
    for operator, count in work.operations.most_common():
        name = _PLAIN_NAMES.get(operator, operator)
        counts[name] = counts.get(name, 0) + count
    return ", ".join(f"{_amount(count)} {name}" for name, count in counts.items() if count)


def _traffic(counts: Mapping[ir.Buffer, int], verb: str, names_tensors: bool) -> str:
    names = f" ({', '.join(buffer.name for buffer in counts)})" if names_tensors else ""
    return f"{size(sum(counts.values()))} {verb}{names}" if counts else f"nothing {verb}"
