"""Finds the text that a function was compiled from, under any decorators that only pass its call on.

The file may have been edited since it was imported, and a line may hold several lambdas. So a position is only a
hint: a definition counts when it compiles to the instructions that the function has.
"""

import ast
import contextlib
import dis
import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from hybrid.errors import CompileError
from hybrid.frontends.guards.allowed import CACHED
from hybrid.frontends.guards.spelling import with_inner
from hybrid.frontends.script.signatures import signatures_of
from hybrid.frontends.script.trees import compile_function, copied, parameters_of, parse

Definition = ast.FunctionDef | ast.Lambda

# These depend on the surrounding module, and not on the function's text.
_PADDING = ("NOP", "PUSH_NULL", "EXTENDED_ARG")
_SAME_AS = {"LOAD_METHOD": "LOAD_ATTR"}
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_MUTATORS = ("update", "setdefault", "pop", "clear", "fill", "sort", "put", "resize", "copyto")


def locate(function: FunctionType) -> tuple[Definition, list[str]]:
    """The function's definition, and the lines of its file."""
    code, has_text = function.__code__, False
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise CompileError(f"`{code.co_name}` is an async function", remedy="Write it with a plain `def`.")
    for lines in _versions(function):
        has_text |= bool(lines)
        candidates = _definitions("".join(lines)).get(code.co_name, [])
        for tree in sorted(candidates, key=lambda tree: abs(first_line_of(tree) - code.co_firstlineno)):
            tree = _with_private_names(tree, code)
            if _compiles_to(tree, code):
                return tree, lines
    if has_text:
        raise CompileError(
            f"{code.co_filename} has changed since `{code.co_name}` was defined at its line {code.co_firstlineno}",
            remedy="Reload the module or restart Python, with no import hook that rewrites its functions.",
        )
    raise CompileError(
        f"Python has no source to show for `{code.co_name}`",
        remedy="Define it in a file or a notebook cell, or pass its source to `kernel` as a string.",
    )


def _versions(function: FunctionType) -> Iterator[list[str]]:
    """The text that Python remembers, and then the text as it is now."""
    yield linecache.getlines(function.__code__.co_filename, function.__globals__)
    with contextlib.suppress(OSError, IndexError):
        yield inspect.findsource(function)[0]


@lru_cache(maxsize=64)  # the array library alone has some forty files
def _definitions(text: str) -> dict[str, list[Definition]]:
    found: dict[str, list[Definition]] = {}
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.Module(parse(text, "<source>"), [])):
            if isinstance(node, Definition):
                found.setdefault(getattr(node, "name", "<lambda>"), []).append(node)
    return found


def first_line_of(tree: Definition) -> int:
    return min(node.lineno for node in (tree, *getattr(tree, "decorator_list", ())))


def _with_private_names(tree: Definition, code: CodeType) -> Definition:
    """In a class, Python reads `self.__x` as `self._Class__x`."""
    private = {name[name.index("__", 1) :]: name for name in code.co_names if name[:1] == "_" and "__" in name[1:-2]}
    if private:
        tree = copied(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                node.attr = private.get(node.attr, node.attr)
    return tree


def _compiles_to(tree: Definition, code: CodeType) -> bool:
    try:
        candidate = compile_function(tree, code.co_freevars, code)
    except SyntaxError:
        return False
    if _parameters(candidate) != _parameters(code):
        return False
    if any({"@pytest_ar", "@py_builtins"}.intersection(part.co_names) for part in with_inner(code)):
        return _operands_outside_asserts(candidate, tree) == _operands_outside_asserts(code, tree)
    return _instructions(candidate) == _instructions(code)


def _parameters(code: CodeType) -> object:
    return inspect.getargs(code), code.co_posonlyargcount, code.co_kwonlyargcount


def _operand(instruction: dis.Instruction, code: CodeType) -> object:
    if instruction.opcode not in dis.hasconst or instruction.arg is None:
        return instruction.argval
    constant = code.co_consts[instruction.arg]
    if isinstance(constant, CodeType):
        return tuple(_instructions(constant))
    return constant if isinstance(constant, frozenset) else repr(constant)


def _instructions(code: CodeType) -> list[tuple[str, object]]:
    kept: list[dis.Instruction] = []
    place: dict[int, int] = {}
    for instruction in dis.get_instructions(code):
        place[instruction.offset] = len(kept)
        if instruction.opname not in _PADDING:
            kept.append(instruction)
    return [
        (_SAME_AS.get(i.opname, i.opname), place[i.argval] if i.opcode in _JUMPS else _operand(i, code)) for i in kept
    ]


def _operands_outside_asserts(code: CodeType, tree: Definition) -> set[tuple[int, object]]:
    """What each line mentions: all that can be compared once pytest has rewritten a function's asserts."""
    first = first_line_of(tree)
    asserts = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    skipped = {line - first for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    mentioned = {
        (i.positions.lineno - code.co_firstlineno, _operand(i, part))
        for part in with_inner(code)
        for i in dis.get_instructions(part)
        if i.positions and i.positions.lineno and i.opcode not in _JUMPS and i.opname not in _PADDING
        if not isinstance(i.argval, CodeType)
    }
    return {(line, operand) for line, operand in mentioned if line not in skipped and operand not in (None, "None")}


def unwrapped(function: Any) -> Any:
    """What is under the decorators that cannot change the answer, such as a timer. Any other wrapper stays."""
    return inspect.unwrap(function, stop=lambda wrapper: not _is_transparent(wrapper))


def _is_transparent(wrapper: Any) -> bool:
    if not isinstance(wrapper, FunctionType):
        is_numbas = hasattr(wrapper, "py_func") and not signatures_of(wrapper)
        return is_numbas or isinstance(wrapper, staticmethod | CACHED)
    inner = inspect.getattr_static(wrapper, "__wrapped__")
    try:
        names = {name for name, value in inspect.getclosurevars(wrapper).nonlocals.items() if value is inner}
        return _only_forwards(locate(wrapper)[0], names)
    except (CompileError, ValueError):
        return False


def _only_forwards(tree: Definition, inner_names: set[str]) -> bool:
    """Whether the wrapper makes one call, with its own arguments, and returns that call's result untouched."""
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in inner_names]
    if len(calls) != 1 or any(isinstance(node, ast.For | ast.While) for node in nodes) or tree.args.defaults:
        return False
    (call,) = calls
    own = [arg.arg for arg in (*tree.args.posonlyargs, *tree.args.args)]
    own += [stars + arg.arg for stars, arg in (("*", tree.args.vararg), ("**", tree.args.kwarg)) if arg]
    if [*map(ast.unparse, (*call.args, *call.keywords))] != own:
        return False
    kept = [node.targets[0] for node in nodes if isinstance(node, ast.Assign) and node.value is call]
    results = {target.id for target in kept if isinstance(target, ast.Name)}
    guarded = results | {arg.arg for arg in parameters_of(tree)}
    targets = [node for node in nodes if _may_be_changed(node) and node not in kept]
    if any(isinstance(part, ast.Name) and part.id in guarded for target in targets for part in ast.walk(target)):
        return False
    returned = [tree.body] if isinstance(tree, ast.Lambda) else [n.value for n in nodes if isinstance(n, ast.Return)]
    return bool(returned) and all(value is call or getattr(value, "id", None) in results for value in returned)


def _may_be_changed(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(_, method)):
            return method in _MUTATORS
        case ast.keyword(name):
            return name == "out"
    return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
