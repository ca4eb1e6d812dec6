"""Random scalar code in which dtypes, Python's numbers and `math` calls meet, and variables change their types."""

import math
import random
from dataclasses import dataclass

import numpy as np

from tests.support.undecorated import INTEGERS

_DTYPES = [*INTEGERS, "uint8", "int32", "int64", "bool", *["float32"] * 5, "float64", "float64"]
_INTS = [0, 0, 1, 1, 2, 3, 7, -1, -5, 100, 200, 255, 300, 70000, 2**24 + 1, 2**31, 2**53 + 1, 2**62, 2**64 - 1]
_FLOATS = [0.0, 0.0, 1.0, 0.5, 0.1, -2.5, 0.99, 1 - 1e-9, 1e-50, 1e30, 1e300]
_LENGTH = 4


@dataclass(frozen=True)
class Case:
    source: str
    dtypes: tuple[str, ...]
    strict: bool
    seed: int

    @property
    def may_sum(self):
        """Whether a sum may start from a Python int. Its total must fit its dtype, but its terms need not."""
        return any(step in self.source for step in ("t0 += ", "t0 -= ", " + t0\n", "t1 += ", "t1 -= ", " + t1\n"))

    def calls(self, count):
        """Lists of arguments: three arrays, a Python int and a Python float."""
        draw = random.Random(self.seed)
        integers = _INTS[:-4] if self.seed % 4 else _INTS[-4:-1]  # those of 32 bits have code of their own
        for _ in range(count):
            wild = draw.choice([0, 0.1, 0.5])
            arrays = [np.array([_cell(draw, dtype, wild) for _ in range(_LENGTH)], dtype) for dtype in self.dtypes]
            yield [*arrays, draw.choice(integers), draw.choice(_FLOATS)]


def _cell(draw, dtype, wild):
    is_wild = draw.random() < wild
    if dtype == "bool":
        return draw.random() < 0.5
    if "float" in dtype:
        special = [0.1, 1.0, 200.0, 6e4, math.inf, -math.inf, math.nan] + [1e30] * (dtype != "float16")
        return draw.choice(special) if is_wild else draw.gauss(0, 3)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    special = [low, high, high - 1, high // 2 + 2, min(200, high)]
    return draw.choice(special) if is_wild else draw.randint(max(low, -9), 12)


def draw(seed):
    return _Writer(seed).case()


class _Writer:
    def __init__(self, seed):
        self.random, self.seed, self.lines, self.names = random.Random(seed), seed, [], []
        self.strict = self.chance(0.5)
        self.has_floats = self.chance(0.65)
        dtypes = [each for each in _DTYPES + ["float16"] * self.strict if self.has_floats or "float" not in each]
        self.dtypes = self.random.choices(self.random.sample(dtypes, self.pick(1, 2, 2, 3)), k=3)
        # Only a strict kernel promises the order and the rounding of floats that a loop carries.
        self.carries = self.strict or not self.has_floats

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def case(self):
        carried = [f"t{n}" for n in range(self.pick(0, 1, 1, 2) if self.carries else 0)]
        head = [f"{name} = {self.pick(self.literal(), '0', 'k')}" for name in carried]
        self.names += carried
        for number in range(self.pick(1, 2, 3)):
            self.statement(f"v{number}", carried)
        wide = "'float64'" if self.has_floats or self.chance(0.3) else "'int64'"
        head += [f"y = output_tensor((len(a), 2), {wide})", f"z = output_tensor(len(a), '{self.pick(*self.dtypes)}')"]
        self.lines += [f"y[i, 0] = {self.names[-1]}", f"y[i, 1] = {self.value(2)}"]
        self.lines += [f"z[i] {self.pick('=', '+=')} {self.value(1)}"] * self.chance(0.4)
        body = [*head, "for i in range(len(a)):", *(f"    {line}" for line in self.lines)]
        body.append(f"return {', '.join(['y', 'z', *carried])}")
        source = "def f(a, b, c, k, s):\n" + "".join(f"    {line}\n" for line in body)
        return Case(source, tuple(self.dtypes), self.strict, self.seed)

    def statement(self, name, carried):
        if carried and self.chance(0.7):
            total, term = self.pick(*carried), self.value(self.pick(0, 0, 1))
            forms = ["{t} += {v}"] * 3 + ["{t} -= {v}", "{t} *= {v}", "{t} = {v} + {t}", "{t} = {v}"]
            forms += ["{t} = min({t}, {v})", "{t} = max({v}, {t})", "if {v} < {t}: {t} = {v}", "if {c}: {t} += {v}"]
            self.lines.append(self.pick(*forms).format(t=total, v=term, c=self.condition()))
        self.lines.append(f"{name} = {self.value(self.pick(0, 1, 2))}")
        if self.chance(0.5):
            self.lines.append(f"if {self.condition()}: {name} = {self.value(self.pick(0, 0, 1))}")
        self.names.append(name)
        if len(self.names) > 1 and self.chance(0.1) and (self.carries or not carried):
            self.lines.append("{0}, {1} = {1}, {0}".format(*self.random.sample(self.names, 2)))

    def literal(self):
        if self.has_floats and self.chance(0.5):
            return self.pick(*map(repr, _FLOATS), "math.inf", "-math.inf")
        return f"({self.pick(*_INTS[: self.pick(7, 12, None)])})"

    def atom(self):
        if self.names and self.chance(0.4):
            return self.pick(*self.names)
        load = f"{self.pick(*'abc')}[i]"
        return self.pick(
            load, load, load, self.literal(), self.literal(), self.pick("i", "k", "s" * self.has_floats or "k")
        )

    def condition(self):
        return f"{self.pick(*'abc')}[i] {self.pick('<', '>', '>=', '!=')} {self.atom()}"

    def value(self, depth):
        if depth == 0:
            return self.atom()
        forms = ["({} + {})", "({} - {})", "({} * {})", "min({}, {})", "max({}, {})", "({} if {c} else {})"] * 3
        forms += ["({} // {})", "({} % {})", "abs({})", "(-{})", "({} < {})", "({} or {})", "int({})"]
        forms += ["np.maximum({}, {})", "np.abs({})", f"{self.pick(*self.dtypes).replace('bool', 'int8')}({{}})"]
        forms += ["({}, {})[i % 2]"]
        if self.has_floats:
            forms += ["({} / {})", "float({})", "math.sqrt(abs({}))", "math.floor({})", "math.fabs({})"]
            forms += ["math.copysign({}, {})", "({} * {} + {})", "np.sqrt(abs({}) * 1.0)", "(int({}) ** 2)"]
        else:
            forms += ["({} & {})", "({} ^ {})", "({} >> 2)", "({} << 3)", "({} * {} & 65535)", "(1 << ({} & 63))"]
            forms += ["({} ** 2)"]  # of floats, C's pow can be a bit away from the product
        operands = (self.value(self.pick(depth - 1, 0)) for _ in range(3))
        return self.pick(*forms).format(*operands, c=self.condition())
