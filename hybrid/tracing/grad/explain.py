"""The report on a gradient that runs a call at a time: each kernel's forward pass, and then each backward pass."""

from collections import Counter
from collections.abc import Iterator, Sequence

from hybrid.dispatch.call import INTERCEPTOR, Call
from hybrid.dispatch.kernel import build_of
from hybrid.errors import CompileError, user_span
from hybrid.explain.account import GONE, Account, account_of
from hybrid.explain.listings import is_ours
from hybrid.explain.report import Part, Report, Section, counted
from hybrid.ir.printer import show
from hybrid.runtime import native
from hybrid.tracing.grad.steps import KernelStep, Step, Version, leading_to
from hybrid.tracing.grad.tape import BpropStep


def explain(steps: Sequence[Step], ends: Sequence[Version | None], target: str | None) -> Report:
    """Nothing is run. Calls that are alike, as in a Python loop, are shown once."""
    if INTERCEPTOR.get():
        remedy = "Call it outside `jit` and `grad`."
        raise CompileError("a gradient cannot be explained while a function is being traced", user_span(), remedy)
    needed = list(leading_to(steps, filter(None, ends)))
    calls = [(step.forward(), step.backward_from(seeded)) for step, seeded in needed if isinstance(step, KernelStep)]
    with native.COMPILER_LOCK:
        forward = _accounts([call for call, _ in reversed(calls)], target)
        backward = _accounts([call for _, call in calls], target)
        given = Counter(step.rule.name for step, _ in needed if isinstance(step, BpropStep))
        summary = (
            f"forward: {_names(forward)}",
            f"backward: {_names(backward)}",
            *(f"{name}{_times(count)} has a `bprop`, which is not shown" for name, count in given.items()),
            *(["Each call is a launch of its own. `hybrid.jit` would fuse them."] if len(calls) > 1 else []),
        )
        passes = [("Forward", forward), ("Backward", backward)]
        accounts = [*forward, *backward]
        sections = [
            Section("Gradient", summary),
            *(each for name, found in passes for each in _sections(name, found, is_only=len(calls) == 1)),
            Section("Key", tuple(dict.fromkeys(term for account in accounts for term in account.terms()))),
        ]
        return Report.of(
            [each for each in sections if each.parts], "\n\n".join(show(each.build.scheduled) for each in accounts)
        )


def _accounts(calls: Sequence[Call], target: str | None) -> Counter[Account]:
    known: dict[tuple[int, tuple[int, ...]], tuple[Account, object]] = {}
    counts = Counter[Account]()
    for call in calls:
        build, translation, sizes = build_of(call, target)
        if (key := (id(translation), tuple(sizes))) not in known:
            known[key] = account_of(build, translation, sizes, call.leaves), translation  # which keeps its identity
        counts[known[key][0]] += 1
    return counts


def _times(count: int) -> str:
    return f" ({counted(count, 'call')})" if count > 1 else ""


def _names(accounts: Counter[Account]) -> str:
    return ", ".join(each.build.unscheduled.name + _times(count) for each, count in accounts.items()) or "no kernel"


def _sections(name: str, accounts: Counter[Account], is_only: bool) -> Iterator[Section]:
    for account in accounts:
        parts: tuple[Part, ...] = (
            *account.listings(None, GONE, lambda file: not is_ours(file)),
            f"loops: {', '.join(account.ways()) or 'serial'}",
            *account.work(),
            *account.checks(),
            *account.launches(),
        )
        yield Section(f"{name}: {account.title()}", parts)
        if is_only:
            yield Section(f"{name} loops with no line of their own", tuple(account.sourceless))
            yield Section(f"{name} schedule", tuple(account.steps()), is_detail=True)
