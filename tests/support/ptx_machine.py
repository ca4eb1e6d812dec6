"""Runs PTX on the CPU. The simulator checks a kernel's source; this checks what numba and NVVM make of it."""

import ctypes
import re

import numpy as np

from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.runtime.cuda import toolchain
from hybrid.runtime.cuda.simulator import warps
from tests.support.ptx_arithmetic import compute, decode, encode, is_type, width


class PtxKernel:
    """It can stand in for the simulator's `Simulated`."""

    def __init__(self, kernel):
        self.kernel, self.text = kernel, toolchain.ptx(kernel)
        head, _, body = re.sub(r"//.*", "", self.text).partition(".entry")[2].partition("{")
        self.parameters, self.labels, self.code = re.findall(r"\.param \.\w+ (\w+)", head), {}, []
        self.symbols = dict.fromkeys(re.findall(r"\.shared \.align \d+ \.b8 (\w+)", self.text), 0)
        for statement in body.split(";"):
            prefix, rest = re.fullmatch(r"((?:\s|[{}]|\$\w+:)*)(.*)", statement, re.DOTALL).groups()
            self.labels |= dict.fromkeys(re.findall(r"(\$\w+):", prefix), len(self.code))
            if rest and not rest.startswith("."):
                guard, opcode, operands = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", rest, re.DOTALL).groups()
                name, *words = opcode.split(".")
                parts = re.findall(r"\{[^}]*\}|[^,\s]+", operands)
                parts = [re.findall(r"[^{},\s]+", part) if part[0] == "{" else part for part in parts]
                options, kinds = [w for w in words if not is_type(w)], [w for w in words if is_type(w)]
                self.code.append((guard, name, options, kinds, parts))

    def launch(self, blocks, arguments, only=None):
        kinds = [
            "u64" if isinstance(p, ir.Buffer) or p.dtype.is_integer else f"f{8 * p.dtype.size}"
            for p in self.kernel.parameters
        ]
        given = dict(zip(self.parameters, map(encode, arguments, kinds), strict=True))
        for block in range(blocks) if only is None else only:
            shared = np.full(self.kernel.shared_bytes, 0xA5, np.uint8)
            start = self.symbols | given | {"%ctaid.x": block}
            with np.errstate(all="ignore"):
                _run([_Thread(self, start | {"%tid.x": n}, shared).run() for n in range(self.kernel.threads)])


def _run(threads):
    """A thread yields whom it waits for, why, and a value. It gets back the values of them all."""
    ready, waiting = [(number, None) for number in range(len(threads))], {}
    while ready:
        number, answer = ready.pop()
        try:
            members, reason, value = threads[number].send(answer)
        except StopIteration:
            continue
        assert number in members
        group = waiting.setdefault((members, reason), {})
        group[number] = value
        if len(group) == len(members):
            values = waiting.pop((members, reason))
            ready += [(member, values) for member in members]
    assert not waiting, "deadlock"


class _Thread:
    def __init__(self, program, registers, shared):
        self.program, self.registers, self.shared = program, registers, shared
        self.number = registers["%tid.x"]
        self.warp = self.number - self.number % 32

    def value(self, operand):
        if operand in self.registers:
            return self.registers[operand]
        if operand[:2] in ("0f", "0d"):
            return int(operand[2:], 16)
        return 0xDEAD if operand[0] == "%" else int(operand.rstrip("U"), 0) % 2**64  # LLVM copies undefined registers

    def address(self, operand, options, size):
        at = sum(map(self.value, operand[1:-1].split("+"))) % 2**64
        assert at % size == 0, "misaligned"
        if "shared" not in options:
            return at
        assert at + size <= self.shared.size
        return self.shared.ctypes.data + at

    def members(self, mask):
        return tuple(self.warp + lane for lane in range(32) if mask >> lane & 1)

    def run(self):
        position, registers = 0, self.registers
        while True:
            guard, name, options, kinds, parts = self.program.code[position]
            position += 1
            if guard and bool(self.value(guard.lstrip("!"))) == guard.startswith("!"):
                continue
            if name == "ret":
                return
            if name == "bra":
                position = self.program.labels[parts[0]]
            elif name in ("ld", "st", "atom", "red"):
                self.access(name, options, kinds[0], parts)
            elif name in ("bar", "barrier", "vote", "shfl", "mma", "ldmatrix"):
                yield from self.meet(name, options, kinds, parts)
            elif isinstance(parts[0], list):
                size = width(kinds[0]) // len(parts[0])
                registers |= {part: self.value(parts[1]) >> size * n & 2**size - 1 for n, part in enumerate(parts[0])}
            elif isinstance(parts[1], list):
                size = width(kinds[0]) // len(parts[1])
                registers[parts[0]] = sum(self.value(part) % 2**size << size * n for n, part in enumerate(parts[1]))
            else:
                registers[parts[0]] = compute(name, options, kinds, [self.value(part) for part in parts[1:]])

    def access(self, name, options, kind, parts):
        size = width(kind) // 8
        if "param" in options:
            self.registers[parts[0]] = self.registers[parts[1][1:-1]]
            return
        where, cells = parts[:2] if name in ("st", "red") else parts[1::-1]
        cells = cells if isinstance(cells, list) else [cells]
        start = self.address(where, options, size * len(cells))
        for at, cell in zip(range(start, start + size * len(cells), size), cells, strict=True):
            old = new = int.from_bytes(ctypes.string_at(at, size), "little")
            if name == "st":
                new = self.value(cell)
            elif "cas" in options:
                new = self.value(parts[3]) if old == decode(self.value(parts[2]), kind) else old
            elif name != "ld":
                new = compute(options[-1], [], [kind], [old, self.value(parts[-1])])
            if name != "ld":
                ctypes.memmove(at, (new % 256**size).to_bytes(size, "little"), size)
            if name in ("ld", "atom"):
                self.registers[cell] = decode(old, kind) % 2**64 if kind[0] == "s" else old

    def meet(self, name, options, kinds, parts):
        registers, block, warp = self.registers, tuple(range(self.program.kernel.threads)), self.members(-1)
        lane = self.number % 32
        if name == "bar":
            yield self.members(self.value(parts[0])) if "warp" in options else block, tuple(options), None
        elif name in ("barrier", "vote"):
            members, mine = (block, parts[2]) if name == "barrier" else (self.members(self.value(parts[2])), parts[1])
            registers[parts[0]] = int(any((yield members, name, self.value(mine)).values()))
        elif name == "shfl":
            assert "bfly" in options and self.value(parts[3]) == 31
            values = yield self.members(self.value(parts[4])), name, self.value(parts[1])
            registers[parts[0]] = values[self.number ^ self.value(parts[2])]
        elif name == "ldmatrix":
            rows = yield warp, name, np.frombuffer(ctypes.string_at(self.address(parts[1], options, 16), 16), np.uint16)
            for n, register in enumerate(parts[0]):
                square = np.array([rows[self.warp + 8 * n + row] for row in range(8)])
                low, high = (square.T if "trans" in options else square)[lane // 4, 2 * (lane % 4) :][:2].tolist()
                registers[register] = low | high << 16
        else:
            pairs, sums = [self.value(r) for r in parts[1] + parts[2]], [decode(self.value(r), "f32") for r in parts[3]]
            lanes = yield warp, name, (*pairs, *sums)
            results = warps.mma(DType.FLOAT16 if kinds[1] == "f16" else DType.BFLOAT16, [lanes[n] for n in warp])
            registers |= {register: encode(x, "f32") for register, x in zip(parts[0], results[lane], strict=True)}
