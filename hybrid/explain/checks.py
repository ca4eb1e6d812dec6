"""The checks that are left to run time."""

from collections.abc import Iterator

from hybrid.analysis.places import Path, nested_blocks, operand_paths
from hybrid.errors import Span
from hybrid.explain.listings import is_ours
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import statements

_HOISTED = "one test ahead of the loop stands for its checks; if that fails, a slower, checked copy runs"


def remaining_checks(unscheduled: ir.Program, scheduled: ir.Program) -> list[tuple[Span | None, str]]:
    """In words, in the order of their lines."""
    usual = (
        node for stmt, _ in usual_statements(scheduled.body) for node in (stmt, *(n for n, _ in operand_paths(stmt)))
    )
    found = {(_users(node.span), _check(node)): None for node in usual if isinstance(node, ir.Check | ir.Assert)}
    found |= {(_users(stmt.span), _HOISTED): None for stmt in statements(unscheduled.body) if _is_hoisted_test(stmt)}
    return sorted(found, key=lambda each: each[0].line if each[0] else 0)


def _users(span: Span | None) -> Span | None:
    """A line of one of our own operators would mean nothing to the reader."""
    return None if span is None or is_ours(span.file) else span


def _is_hoisted_test(stmt: ir.Stmt) -> bool:
    """It takes the span of the nest that it chooses a copy of."""
    if not isinstance(stmt, ir.If) or stmt.span is None:
        return False
    return any(each.span == stmt.span and isinstance(each, ir.For | ir.While) for each in statements(stmt.otherwise))


def usual_statements(block: ir.Block, path: Path = ()) -> Iterator[tuple[ir.Stmt, Path]]:
    """All but those of the checked copies of nests."""
    for stmt in block:
        yield stmt, path
        for inner, frame in nested_blocks(stmt)[: 1 if _is_hoisted_test(stmt) else None]:
            yield from usual_statements(inner, (*path, frame))


def _check(node: ir.Check | ir.Assert) -> str:
    span = _users(node.span)
    subject = f"`{span.text[span.start : span.end]}`" if span else "an operator" if node.span else "generated code"
    return f"{subject} is checked as it runs, and may raise {node.fault.error.__name__}"
