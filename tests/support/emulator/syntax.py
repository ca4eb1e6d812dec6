"""Reads the text of a PTX module."""

import math
import re
from dataclasses import dataclass, field

_FUNCTION = re.compile(
    r"(?:\.(?:visible|weak|extern)\s+)*\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])"
)
_HEADER = re.compile(r"\.(version|target|address_size)\s+(.*)")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"[{(][^})]*[})]|\[[^\]]*\]|[^,\s]+")
_VARIABLE = re.compile(r"(.*)\.[bsuf](\d+)\s+(?:\.ptr.*\s)?([\w$%]+)(?:\[(\d*)\])?\s*(?:=\s*\{?([^}]*)\}?)?", re.DOTALL)
_SPACE = re.compile(r"\s*")


class Unsupported(Exception):
    """The module has something that the emulator does not know."""


@dataclass
class Variable:
    name: str
    space: str
    bits: int  # of an element
    size: int  # in bytes; 0 for dynamic shared memory
    alignment: int
    values: list[str]


@dataclass
class Registers:
    names: list[str]  # `%r<5>` is kept as `%r<`
    kind: str


@dataclass
class Label:
    name: str


@dataclass
class Instruction:
    line: int
    guard: str | None
    opcode: str
    operands: list[str | list[str]]


@dataclass
class Function:
    name: str
    results: list[Variable]
    parameters: list[Variable]
    most_threads: int
    body: list  # of the classes above, and of lists for inner scopes


@dataclass
class Module:
    header: dict[str, str] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    entries: list[Function] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)


def parse(text):
    reader, module = _Reader(re.sub(r"//.*", "", text)), Module()
    while reader.take(_SPACE) and reader.position < len(reader.text):
        if found := reader.take(_HEADER):
            module.header[found[1]] = found[2].strip()
        elif found := reader.take(_FUNCTION):
            kind, results, name, parameters, directives, end = found.groups()
            if end == "{":
                bound = re.search(r"\.maxntid([\d\s,]+)", directives)
                threads = math.prod(map(int, bound[1].split(","))) if bound else 0
                function = Function(name, _variables(results), _variables(parameters), threads, reader.scope())
                (module.entries if kind == "entry" else module.functions).append(function)
        else:
            module.variables.append(_variable(reader.take(_STATEMENT)[3]))
    return module


class _Reader:
    def __init__(self, text):
        self.text, self.position, self._line, self._counted = text, 0, 1, 0

    def take(self, pattern):
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def scope(self):
        body = []
        while (found := self.take(_STATEMENT))[1] != "}":
            brace, label, statement = found.groups()
            if brace or label:
                body.append(self.scope() if brace else Label(label))
            elif statement.startswith(".reg"):
                kind, names = re.fullmatch(r"\.reg\s*\.(\w+)(.*)", statement, re.DOTALL).groups()
                body.append(Registers(re.findall(r"([\w$%]+<?)(?:\d+>)?", names), kind))
            elif not statement.startswith("."):
                body.append(self._instruction(statement, found.start(3)))
            elif not statement.startswith(".pragma"):
                body.append(_variable(statement))
        return body

    def _instruction(self, statement, start):
        self._line += self.text.count("\n", self._counted, start)
        self._counted = start
        guard, opcode, rest = _INSTRUCTION.fullmatch(statement).groups()
        parts = [re.findall(r"[^,\s]+", part[1:-1]) if part[0] in "{(" else part for part in _OPERAND.findall(rest)]
        return Instruction(self._line, guard, opcode, parts)


def _variables(text):
    return [_variable(part) for part in (text or "").split(",") if part.strip()]


def _variable(text):
    found, space = _VARIABLE.fullmatch(text.strip()), re.search(r"\.(param|shared|local|global|const)\b", text)
    if not found or not space:
        raise Unsupported(f"unknown declaration: {text.strip()}")
    qualifiers, bits, name, count, values = found.groups()
    size, alignment = int(bits) // 8, re.search(r"\.align (\d+)", qualifiers)
    values = re.findall(r"[^,\s]+", values or "")
    count = 1 if count is None else int(count or len(values))
    return Variable(name, space[1], int(bits), size * count, int(alignment[1]) if alignment else size, values)
