"""Finds the functions that spans point into, and sets notes beside their lines."""

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from hybrid import errors
from hybrid.errors import Span
from hybrid.explain.report import Line, Listing, Note
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.trees import parse

Notes = Mapping[tuple[str, int], Iterable[Note]]  # by file and line
_PACKAGE = Path(errors.__file__).parent


def listings(source: Source | None, spans: Iterable[Span], notes: Notes, missing: Note) -> list[Listing]:
    """The kernel's own file comes first. `missing` goes beside a loop of the source that has no note."""
    files: dict[str, dict[int, str]] = defaultdict(dict)
    loops: set[tuple[str, int]] = set()
    if source:
        files[source.file] = dict(enumerate(source.lines, source.first_line))
        loops |= {(source.file, line) for line in _loop_lines(source.tree)}
    functions: dict[str, list[ast.FunctionDef]] = {}
    for span in spans:
        lines = files[span.file]
        # A file may have been edited since. Then there are only the lines that the spans carry.
        if linecache.getline(span.file, span.line).rstrip() == span.text:
            if span.file not in functions:
                functions[span.file] = _functions(span.file)
            around = [each for each in functions[span.file] if each.lineno <= span.line <= (each.end_lineno or 0)]
            if around and around[-1].lineno not in lines:
                for number in range(around[-1].lineno, (around[-1].end_lineno or 0) + 1):
                    lines.setdefault(number, linecache.getline(span.file, number).rstrip())
            loops |= {(span.file, line) for each in around[-1:] for line in _loop_lines(each)}
        lines[span.line] = span.text
    noted = dict.fromkeys(loops, (missing,)) | {key: tuple(each) for key, each in notes.items()}
    return [_listing(file, lines, noted) for file, lines in files.items()]


def is_ours(file: str) -> bool:
    return Path(file).is_relative_to(_PACKAGE)


def short_name(file: str) -> str:
    return file if file.startswith("<") else Path(file).name


def _functions(file: str) -> list[ast.FunctionDef]:
    """Outer ones come before those inside them."""
    try:
        tree = ast.Module(parse("".join(linecache.getlines(file)), file), [])
    except (SyntaxError, ValueError, RecursionError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]


def _loop_lines(function: ast.FunctionDef) -> set[int]:
    return {node.lineno for node in ast.walk(function) if isinstance(node, ast.For | ast.While)}


def _listing(file: str, lines: dict[int, str], notes: Mapping[tuple[str, int], tuple[Note, ...]]) -> Listing:
    """Each run of lines loses the indentation that all of it has."""
    runs: list[list[int]] = []
    for number in sorted(lines):
        if number - 1 not in lines:
            runs.append([])
        runs[-1].append(number)
    shown = []
    for run in runs:
        codes = [lines[number].expandtabs(4) for number in run]
        margin = min((found.start() for code in codes if (found := re.search(r"\S", code))), default=0)
        shown += [Line(n, code[margin:], notes.get((file, n), ())) for n, code in zip(run, codes, strict=True)]
    while len(shown) > 1 and not shown[-1].code:
        shown.pop()
    while len(shown) > 1 and not shown[0].code:
        del shown[0]
    return Listing(short_name(file), tuple(shown))
