"""Turns a PTX module into C that defines one `Kernel` of kernel.h.

The entry and the functions that it calls become one C function, whose `switch` goes on from where the thread stopped.
"""

import itertools
import json
import math
import re
import struct
from collections import ChainMap, Counter

from tests.support.emulator import arithmetic, effects
from tests.support.emulator.syntax import Instruction, Label, Registers, Unsupported, Variable

_INSTRUCTIONS = arithmetic.INSTRUCTIONS | effects.INSTRUCTIONS
_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|f(32|64)|b?f16(x2)?|tf32")
_SPECIAL = {
    f"%{name}.{axis}": f"t->{name}[{n}]" for name in ("tid", "ntid", "ctaid", "nctaid") for n, axis in enumerate("xyz")
}
_SPECIAL |= {"%laneid": "t->laneid", "WARP_SZ": "32"}


class Form:
    """An instruction, taken apart."""

    def __init__(self, instruction):
        self.name, *words = instruction.opcode.split(".")
        self.kinds = [word for word in words if _TYPE.fullmatch(word)]
        self.modifiers = [word for word in words if word not in self.kinds]
        self.operands, self.line = instruction.operands, instruction.line

    def take(self, *choices):
        """Whichever of these modifiers it has, or None."""
        for word in self.modifiers:
            if word in choices:
                self.modifiers.remove(word)
                return word
        return None

    def need(self, *choices):
        if word := self.take(*choices):
            return word
        raise Unsupported(f"it lacks .{' or .'.join(choices)}")


class _Layout:
    def __init__(self):
        self.size = 0

    def place(self, variable):
        start = self.aligned(variable.alignment)
        self.size = start + variable.size
        return start

    def aligned(self, alignment):
        return -(-self.size // alignment) * alignment


def translate(module, text):
    return _Translator(module).source(text)


class _Translator:
    def __init__(self, module):
        (self._entry,), self._module = module.entries, module
        self._frame, self._shared, self._parameters = _Layout(), _Layout(), _Layout()
        self._numbers, self._slots, self._tables, self._lines = itertools.count(1), {}, {}, []
        self._names, self._dynamic_alignment, self._function = ChainMap(), 1, None
        self.carry = f"{self._slot('carry')}.u8"

    def source(self, text):
        module, entry = self._module, self._entry
        self._mentions = Counter(re.findall(r"[\w$%]+", text))
        for variable in module.variables:
            self._declare(variable)
        self._callees = {f.name: [self._in_frame(each) for each in f.results + f.parameters] for f in module.functions}
        offsets = [self._parameters.place(each) for each in entry.parameters]
        self._define(entry, entry.parameters, [f"(U64)(t->parameters + {offset})" for offset in offsets])
        for function in module.functions:
            self._define(function, function.results + function.parameters, self._callees[function.name])
        parameters = "".join(f"{{{at}, {each.size}}}, " for at, each in zip(offsets, entry.parameters, strict=True))
        newline = "\n"
        return f"""#include "kernel.h"
            enum {{ DYNAMIC_SHARED = {self._shared.aligned(self._dynamic_alignment)} }};
            {newline.join(self._tables.values())}
            static void run(Thread *thread, Register *registers) {{
                register Thread *t = thread; register Register *r = registers; register void *place;
                resume: switch (t->resume) {{ case 0: {newline.join(self._lines)} }}
            }}
            static const U32 parameters[][2] = {{{parameters}}};
            static const Span constants[] = {{{"".join(f"{{{name}, sizeof {name}}}, " for name in self._tables)}}};
            const Kernel kernel = {{
                "{entry.name}", run, {len(self._slots)}, {self._frame.aligned(16)}, {entry.most_threads},
                {self._shared.size}, DYNAMIC_SHARED, {int(".cas." in text)}, {len(offsets)}, {len(self._tables)},
                parameters, constants, {json.dumps(text, ensure_ascii=False)}
            }};
        """

    def _define(self, function, variables, places):
        self._function, outer = function, self._names
        self._names = outer.new_child({each.name: place for each, place in zip(variables, places, strict=True)})
        self._lines.append(f"{self._start_of(function.name)}:;")
        self._scope(function.body)
        self._lines.append(self.leave())
        self._names = outer

    def _scope(self, body):
        outer, number = self._names, next(self._numbers)
        self._names = outer.new_child(
            {each.name: f"L{next(self._numbers)}" for each in body if isinstance(each, Label)}
        )
        for statement in body:
            match statement:
                case Instruction():
                    self._lines.append(self._instruction(statement))
                case Label(name):
                    self._lines.append(f"{self.label(name)}:;")
                case Registers(names, kind):
                    self._names.update(dict.fromkeys(names, (number, kind)))
                case Variable():
                    self._declare(statement)
                case list():
                    self._scope(statement)
        self._names = outer

    def _instruction(self, instruction):
        form = Form(instruction)
        try:
            statement = _INSTRUCTIONS[form.name](self, form)
            if form.modifiers:
                raise Unsupported(f".{form.modifiers[0]}")
        except (Unsupported, KeyError, ValueError) as error:
            raise Unsupported(f"unknown instruction at line {form.line}: {instruction.opcode} ({error})") from None
        return f"if ({self.value(instruction.guard, 'pred')}) {{ {statement} }}" if instruction.guard else statement

    def _declare(self, variable):
        """A variable's name stands for its address in its own space."""
        if variable.space == "param":
            address = self._in_frame(variable)
        elif variable.space == "local":
            address = str(self._frame.place(variable))
        elif variable.space == "shared" and variable.size:
            address = f"(FIRST_SHARED + {self._shared.place(variable)})"
        elif variable.space == "shared":
            self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment)
            address = "(FIRST_SHARED + DYNAMIC_SHARED)"
        else:
            name, bits = f"table{len(self._tables)}", variable.bits
            values = ", ".join(_literal(value, f"u{bits}") for value in variable.values)
            self._tables[name] = (
                f"static _Alignas({variable.alignment}) U{bits} {name}[{variable.size * 8 // bits}] = {{{values}}};"
            )
            address = f"(U64){name}"
        self._names[variable.name] = address

    def _in_frame(self, variable):
        return f"(U64)(t->frame + {self._frame.place(variable)})"

    def _slot(self, key):
        return f"r[{self._slots.setdefault(key, len(self._slots))}]"

    def _declaration(self, name):
        """For a register, its scope's number and its type."""
        for names in self._names.maps:
            if found := names.get(name) or names.get(name.rstrip("0123456789") + "<"):
                return found
        return _SPECIAL[name]

    def _start_of(self, name):
        return f"F_{name.replace('$', '_')}"

    # What instructions are written with.

    def value(self, operand, kind):
        if operand[0] == "!":
            return f"!{self.value(operand[1:], kind)}"
        if operand[0] in "-0123456789":
            return _literal(operand, kind)
        member = "u8" if kind == "pred" else kind.replace("b", "u")
        if isinstance(declared := self._declaration(operand), tuple):
            return f"{self._slot((declared, operand))}.{member}"
        return f"({member.upper()}){declared}"

    def is_predicate(self, operand):
        return operand[0] not in "-0123456789" and self._declaration(operand.lstrip("!"))[1] == "pred"

    def is_read(self, target):
        """Whether a register that is written here may be read anywhere."""
        return target != "_" and self._mentions[target] > 1

    def assign(self, target, kind, value):
        return "" if target == "_" else f"{self.value(target, kind)} = {value};"

    def assign_all(self, targets, kind, values):
        """Every value is worked out before any target changes."""
        moves = " ".join(self.assign(target, kind, f"v{n}") for n, target in enumerate(targets))
        return f"{{ U64 {', '.join(f'v{n} = {value}' for n, value in enumerate(values))}; {moves} }}"

    def address(self, operand):
        base, *offsets = operand[1:-1].replace(" ", "").split("+")
        declared = None if base[0] in "-0123456789" else self._declaration(base)
        kind = f"u{arithmetic.width(declared[1])}" if isinstance(declared, tuple) else "u64"
        return f"({' + '.join([self.value(base, kind), *(_literal(offset, 's64') for offset in offsets)])})"

    def label(self, name):
        return self._names[name]

    def suspend(self):
        number = next(self._numbers)
        return f"t->resume = {number}; return; case {number}:;"

    def call(self, name, arguments, results):
        """No function calls itself, so each has one place for its parameters and for where it returns to."""
        (function,), number = (each for each in self._module.functions if each.name == name), next(self._numbers)
        places = zip(results + arguments, self._callees[name], function.results + function.parameters, strict=True)
        copies = [(self._names[ours], theirs, variable.size) for ours, theirs, variable in places]
        copy = "__builtin_memcpy((void *){}, (void *){}, {});".format
        before = " ".join(copy(theirs, ours, size) for ours, theirs, size in copies[len(results) :])
        after = " ".join(copy(*each) for each in copies[: len(results)])
        return f"{before} {self._slot(name)}.u32 = {number}; goto {self._start_of(name)}; case {number}:; {after}"

    def leave(self):
        if self._function is self._entry:
            return "return;"
        return f"t->resume = {self._slot(self._function.name)}.u32; goto resume;"


def _literal(text, kind):
    is_float = text[:2].lower() in ("0f", "0d")
    number = int(text[2:], 16) if is_float else int(text.rstrip("U"), 0)
    if kind == "pred":
        return str(int(number != 0))
    if kind[0] != "f":
        return f"({kind.replace('b', 'u').upper()}){number % 2**64:#x}"
    if not is_float:
        raise Unsupported(f"{text} as a float")
    bits = 4 * len(text[2:])
    (value,) = struct.unpack(">f" if bits == 32 else ">d", bytes.fromhex(text[2:]))
    return f"({kind.upper()}){value.hex()}" if math.isfinite(value) else f"(Register){{.u{bits} = {number:#x}}}.f{bits}"
