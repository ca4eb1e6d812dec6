"""The report that a traced function's `explain` gives."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from hybrid.driver.cache import find_or_build, find_or_build_for_device
from hybrid.explain.account import Account
from hybrid.explain.listings import is_ours
from hybrid.explain.report import Arrow, Box, Note, Part, Picture, Report, Section, counted, listed, shortened
from hybrid.ir.printer import show
from hybrid.planning.targets import NAMED_GPUS
from hybrid.runtime import host
from hybrid.tracing.jit.graph import KernelNode, Node, OpaqueNode, Value
from hybrid.tracing.jit.plan import Plan, Unit, units_of
from hybrid.transforms.results import AdjointSpan

_LONGEST_CALL = 80
_GONE = Note("no loop of its own: it was fused with another of this group, or unrolled")
_TERMS = (
    "group: calls that were compiled together, and run as one program",
    "boundary: a tensor that goes through memory from one group to another, and why the two were not fused",
    "contraction: a nest that reuses its operands as a matrix product does",
)

_Crossing = tuple[int, Value, list[int]]  # a group's position, a tensor that it makes, and the groups that read it


def explain(plan: Plan, why_retraced: str, target: str | None) -> Report:
    launches, accounts = _planned(plan, target)
    crossings = _crossings(launches)
    summary: tuple[Part, ...] = (
        f"{counted(len(plan.graph.nodes), 'node')} in {counted(len(launches), 'group')}",
        f"common subexpressions shared: {plan.shared_count}",
        f"dead nodes dropped: {plan.dropped_count}",
        *([f"traced again on every call, because {why_retraced}"] if why_retraced else []),
        *([_picture(launches, crossings)] if launches else []),
    )
    terms = dict.fromkeys([*_TERMS, *(term for account in accounts.values() for term in account.terms())])
    sections = [
        Section("Graph", summary),
        Section("Boundaries", tuple(_boundary(plan, launches, *crossing) for crossing in crossings) or ("none",)),
        *(Section(f"Group {at + 1}", _group(launch, accounts.get(at))) for at, launch in enumerate(launches)),
        Section("Key", tuple(terms)),
    ]
    return Report.of(sections, "\n\n".join(show(each.build.scheduled) for each in accounts.values()))


def _planned(plan: Plan, target: str | None) -> tuple[Sequence[Unit], dict[int, Account]]:
    """The launches, with an account of each that is compiled. For another target they are fused and built anew."""
    if target in (None, "cuda" if plan.device else "cpu"):
        numbered = enumerate(plan.launches)
        return plan.launches, {at: Account(each.build, each.sizes, each.scalars) for at, each in numbered if each.build}
    gpu = NAMED_GPUS.get(target or "")
    build = partial(find_or_build_for_device, gpu=gpu) if gpu else partial(find_or_build, machine=host.machine())
    units = list(units_of(plan.graph, plan.fuse, gpu or host.machine()))
    return units, {at: Account(build(each.program), (), each.scalars) for at, each in enumerate(units) if each.program}


def _group(launch: Unit, account: Account | None) -> tuple[Part, ...]:
    calls = tuple(map(_node, launch.nodes))
    if account is None:
        return calls
    return (
        *calls,
        f"loops: {', '.join(account.ways()) or 'serial'}",
        *account.work(names_tensors=False),  # the group's names for them are not the user's
        *account.checks(),
        *account.launches(),
        *account.listings(None, _GONE, lambda file: not is_ours(file)),
    )


def _node(node: Node) -> str:
    if isinstance(node, KernelNode) and isinstance(node.callee.program.span, AdjointSpan):
        return node.name  # no line of the user's calls it
    call = shortened(node.span.text[node.span.start : node.span.end], _LONGEST_CALL) if node.span else ""
    where = f", line {node.span.line}, `{call}`" if node.span else ""
    return f"{node.name}{where}" + (f": {node.reason}" if isinstance(node, OpaqueNode) else "")


def _crossings(launches: Sequence[Unit]) -> list[_Crossing]:
    readers: dict[Value, list[int]] = defaultdict(list)
    for at, launch in enumerate(launches):
        for value in dict.fromkeys(launch.inputs):
            readers[value].append(at)
    made = ((at, value) for at, launch in enumerate(launches) for value in launch.outputs)
    return [(at, value, readers[value]) for at, value in made if value in readers]


def _typed(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"


def _boundary(plan: Plan, launches: Sequence[Unit], at: int, value: Value, readers: list[int]) -> str:
    maker = next(node for node in plan.graph.nodes if value in node.outputs)
    fallback = "it is also a result" if value in plan.graph.results else "its producer and its reader share no loop"
    route = f"group {at + 1} to {listed([reader + 1 for reader in readers])}"
    return f"{route}, {_typed(value)} from {maker.name}: {launches[at].reasons[value] or fallback}"


def _picture(launches: Sequence[Unit], crossings: list[_Crossing]) -> Picture:
    carried: dict[tuple[int, int], list[str]] = defaultdict(list)
    for at, value, readers in crossings:
        for reader in readers:
            carried[at, reader].append(_typed(value))
    boxes = (
        Box(f"Group {at + 1}", tuple(node.name for node in launch.nodes), launch.program is not None)
        for at, launch in enumerate(launches)
    )
    return Picture(tuple(boxes), tuple(Arrow(*ends, ", ".join(tensors)) for ends, tensors in carried.items()))
