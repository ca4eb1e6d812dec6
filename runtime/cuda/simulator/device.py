"""The device that NUMBA_ENABLE_CUDASIM=1 gives: host memory, and kernels with a twin in Python for each intrinsic.

Work runs as soon as it is given.
"""

import ast
import ctypes
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from hybrid.codegen.cpu.abi import PARAMETERS, WORD
from hybrid.codegen.cuda import abi
from hybrid.codegen.cuda.abi import Kernel
from hybrid.codegen.function import Function, Intrinsic
from hybrid.errors import DeviceError, InternalError
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType, Number
from hybrid.ir.generations import H100, generation_of
from hybrid.ir.interpreter import evaluate
from hybrid.runtime import buffers
from hybrid.runtime.cuda import launch_program as layout
from hybrid.runtime.cuda.interface import Device, Stream
from hybrid.runtime.cuda.simulator import numbers, warps
from hybrid.runtime.cuda.simulator.memory import Clock, History, Input, Local, Shared, Undefined, Watched
from hybrid.runtime.cuda.simulator.warps import run_block
from hybrid.runtime.profiling import wall_seconds

_COUNT = 2  # so that mixing devices can be tried too
_ALIGNMENT = 256
_POISON = 0xFF  # NaN in every float, so that reading what was never written shows
_FILENAME = "<simulated kernel>"
_BEYOND = "index beyond"  # the space keeps it apart from the source's names

_MEETINGS = frozenset({"sync_block", "sync_team", "any_in_block", "any_in_team", "shuffle", "mma", "load_squares"})
_ACCESSES = frozenset({"load", "store", "load_wide", "store_wide", "load_packed", "store_packed", "copy_async"})


_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(PARAMETERS))
_Extent = tuple[int, DType, int, int]  # what a kernel gets for an address: with it, the offsets that belong to it


class SimulatedDevice(Device):
    name, capability, multiprocessors = "the simulator", (9, 0), 132

    def __init__(self, ordinal: int) -> None:
        if not 0 <= ordinal < _COUNT:
            raise DeviceError(f"there is no GPU {ordinal}", remedy=f"The simulator has {_COUNT}, counted from 0.")
        super().__init__(ordinal)
        self.blocks: dict[int, buffers.Array] = {}  # those in use, by address
        self._running = threading.RLock()
        self._kernels: list[Simulated] = []
        self._handles: dict[str, int] = {}
        self._thread = threading.local()
        functions: dict[int, Callable[..., object]] = {
            layout.LAUNCH: self._launch,
            layout.CLEAR: lambda address, byte, size, *_: ctypes.memset(address, byte & 0xFF, size),
            layout.DOWNLOAD: lambda host, source, size, *_: ctypes.memmove(host, source, size),
        }
        # Here contexts, waiting and capture mean nothing. The table has any number but 0 for the context.
        places = range(0, layout.TABLE_BYTES, WORD)
        self._callbacks = [_CALLBACK(partial(self._answer, functions.get(at, lambda *_: None))) for at in places]
        self.table = np.array([ctypes.cast(each, ctypes.c_void_p).value for each in self._callbacks], np.uint64)

    def _answer(self, function: Callable[..., object], *args: int) -> int:
        try:
            function(*args)
        except BaseException as error:  # it cannot pass through native frames
            self._thread.error = error
            return 1
        return 0

    def failure(self, code: int) -> BaseException:
        return vars(self._thread).pop("error", None) or DeviceError("the simulator was interrupted")

    def allocate(self, size: int, stream: Stream) -> int:
        raw = np.full(size + _ALIGNMENT, _POISON, np.uint8)
        block = raw[-buffers.address(raw) % _ALIGNMENT :][:size]
        self.blocks[buffers.address(block)] = block
        return buffers.address(block)

    def free(self, address: int, stream: Stream) -> None:
        self.blocks.pop(address).fill(_POISON)

    def holds(self, address: int) -> bool:
        return any(start <= address < start + block.size for start, block in self.blocks.copy().items())

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        ctypes.memmove(target, source, size)

    upload = download = copy  # all memory is the host's

    def load(self, kernel: Kernel) -> int:
        with self._running:
            if (handle := self._handles.setdefault(repr(kernel), len(self._kernels))) == len(self._kernels):
                self._kernels.append(Simulated(kernel))
        return handle

    def _launch(self, config: int, handle: int, pointers: int, *_: int) -> None:
        simulated = self._kernels[handle]
        parameters = simulated.kernel.parameters
        dtypes = [np.dtype(np.int64) if isinstance(each, ir.Buffer) else each.dtype.numpy for each in parameters]
        places = zip((ctypes.c_int64 * len(dtypes)).from_address(pointers), dtypes, strict=True)
        arguments = [np.frombuffer(ctypes.string_at(at, dtype.itemsize), dtype).item() for at, dtype in places]
        with self._running:
            simulated.launch(ctypes.c_uint32.from_address(config).value, arguments)

    def assertion(self) -> int:
        return -1  # only a capture launches it

    def is_capturing(self, stream: Stream) -> bool:
        return False

    def order(self, earlier: Stream, later: Stream) -> None:
        """Nothing is ever pending."""

    def synchronize(self, stream: Stream | None) -> None:
        """Nothing is ever pending."""

    def seconds(self, work: Callable[[], object], stream: Stream) -> float:
        return wall_seconds(work)


class Simulated:
    def __init__(self, kernel: abi.Kernel) -> None:
        self.kernel = kernel
        rewriter = _Resumable(kernel.function)
        tree = ast.fix_missing_locations(rewriter.visit(ast.parse(kernel.function.source)))
        self._code, self._places = compile(tree, _FILENAME, "exec"), rewriter.places

    def launch(self, blocks: int, arguments: Sequence[Number], only: Sequence[int] | None = None) -> None:
        """Buffers are given by their addresses in the host's memory. `only` picks some of the blocks to run."""
        kernel, grid = self.kernel, _Grid(self.kernel.shared_bytes)
        self._check_limits(blocks, arguments)
        namespace = {name: grid.twin(wanted) for name, wanted in kernel.function.intrinsics.items()}
        namespace[_BEYOND] = _beyond
        exec(self._code, namespace)
        thread, clock = partial(namespace[kernel.function.name], *self._arguments(arguments)), grid.clock
        try:
            with numbers.LOCK, np.errstate(all="ignore"):
                for block in range(blocks) if only is None else only:
                    grid.begin_block(block)
                    if self._places:
                        run_block([thread() for _ in range(kernel.threads)], self._places, clock)
                        continue
                    for number in range(kernel.threads):
                        clock.run(number)
                        thread()
        except Undefined as error:
            lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == _FILENAME]
            where = "".join(f", at `{kernel.function.source.splitlines()[n - 1].strip()}`" for n in lines if n)
            raise self._bug(f"thread {clock.thread} of block {clock.block}{where}: {error}") from None

    def _bug(self, problem: str) -> InternalError:
        remedy = "This is a bug in hybrid. Please report it with the kernel."
        return InternalError(f"simulating {self.kernel.function.name}: {problem}", remedy=remedy)

    def _check_limits(self, blocks: int, arguments: Sequence[Number]) -> None:
        kernel = self.kernel
        for amount, least, most, what in (
            (blocks, 1, abi.MOST_BLOCKS, "blocks"),
            (kernel.threads, 1, abi.MOST_THREADS, "threads in a block"),
            (kernel.shared_bytes, 0, generation_of(H100).block_shared_bytes, "bytes of shared memory"),
            (8 * len(arguments), 0, abi.MOST_PARAMETER_BYTES, "bytes of arguments"),
        ):
            if not least <= amount <= most:
                raise self._bug(f"a launch has {amount} {what}, and CUDA allows {least} to {most}")

    def _arguments(self, given: Sequence[Number]) -> list[Number | _Extent]:
        pairs = list(zip(self.kernel.parameters, given, strict=True))
        values = {}
        for parameter, value in pairs:
            match parameter:
                case ir.Var(name):
                    values[name] = value
                case ir.Cast(ir.Var(name, dtype)) if not dtype.is_float:
                    values[name] = numbers.held(value, dtype)

        def extent(buffer: ir.Buffer, address: int) -> _Extent:
            shape, strides = ([evaluate(n, values) for n in part] for part in (buffer.shape, linear.strides(buffer)))
            reaches = [(n - 1) * step for n, step in zip(shape, strides, strict=True)]
            low, high = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches) + 1
            return address, buffer.dtype, low, high if all(n > 0 for n in shape) else low

        return [extent(p, int(x)) if isinstance(p, ir.Buffer) else numbers.held(x, p.dtype) for p, x in pairs]


def _report(status: Watched, *words: int) -> None:
    if not status.elements[abi.Status.FAULT]:
        for position, word in enumerate(words):
            status.elements[position] = word


class _Grid:
    def __init__(self, shared_bytes: int) -> None:
        self.clock, self._global, self._shared = Clock(), History(), History()
        self._space = (ctypes.c_char * (shared_bytes + abi.ALIGNMENT))()
        self._shared_bytes = shared_bytes

    def begin_block(self, block: int) -> None:
        self.clock.begin_block(block)
        self._shared.clear()

    def twin(self, intrinsic: Intrinsic) -> Any:
        """None for those that `_Resumable` does away with."""
        clock = self.clock
        match intrinsic.family, intrinsic.parameters:
            case "op", (str(name), DType() as dtype):
                return numbers.operation(name, dtype)
            case "convert", (DType() as source, DType() as target):
                return numbers.conversion(source, target)
            case "input", _:
                return cache(lambda extent: Input(*extent))
            case "pointer", _:
                return cache(lambda extent: Watched(clock, self._global, *extent))
            case "shared", (DType() as dtype, int(offset), int(count), _):
                base = ctypes.addressof(self._space) + -ctypes.addressof(self._space) % abi.ALIGNMENT
                room = max(0, self._shared_bytes - offset) // dtype.size
                pointer = Shared(clock, self._shared, base + offset, dtype, min(count, room))
                return lambda: pointer
            case "local", (DType() as dtype, int(count)):
                return partial(Local, dtype, count)
            case "atomic", (str(name),):
                return lambda pointer, at, value: pointer.atomic(numbers.operation(name, pointer.dtype), at, value)
            case "commit_copies", _:
                return clock.commit_copies
            case "wait_for_copies", (int(pending),):
                return partial(clock.wait_for_copies, pending)
            case "has_fault", _:
                return lambda status: status.elements[abi.Status.FAULT] != 0
        indices = {"thread_index": lambda: clock.thread, "block_index": lambda: clock.block}
        return {"pack": warps.pack, "report": _report, **indices}.get(intrinsic.family)


def _beyond(index: int, dtype: str) -> None:
    raise Undefined(f"the index {index} does not fit in {dtype}")


def _within(index: ast.expr, dtype: DType) -> ast.expr:
    if isinstance(index, ast.Constant) and isinstance(index.value, int) and 0 < index.value <= dtype.limits[1]:
        return index
    low, high = map(ast.Constant, dtype.limits)
    value = ast.Name("the index", ast.Load())  # the space keeps it apart from the source's names
    test = ast.Compare(low, [ast.LtE(), ast.LtE()], [ast.NamedExpr(ast.Name(value.id, ast.Store()), index), high])
    return ast.IfExp(test, value, ast.Call(ast.Name(_BEYOND, ast.Load()), [value, ast.Constant(str(dtype))], []))


class _Resumable(ast.NodeTransformer):
    """Makes a generator of the source: a call that waits for other threads yields its place's number and arguments.

    The other changes only save time: a constant is made once, an access is a call of its pointer's method, and index
    arithmetic is checked in line.
    """

    def __init__(self, function: Function) -> None:
        self._intrinsics = function.intrinsics
        self.places: list[Intrinsic] = []

    def visit_Call(self, call: ast.Call) -> Any:
        self.generic_visit(call)
        intrinsic = self._intrinsics.get(call.func.id) if isinstance(call.func, ast.Name) else None
        return ast.copy_location(self._replacement(intrinsic, call), call) if intrinsic else call

    def _replacement(self, intrinsic: Intrinsic, call: ast.Call) -> ast.expr:
        match intrinsic.family, intrinsic.parameters:
            case "literal", (DType() as dtype,):
                return ast.Constant(numbers.held(ast.literal_eval(call.args[0]), dtype))
            case "constant", (DType() as dtype, str(spelling)):
                return ast.Constant(numbers.held(float(spelling) if dtype.is_float else int(spelling), dtype))
            case "narrow", ():
                return _within(call.args[0], DType.INT32)
            case "divide", (name, DType() as unsigned):
                value, divisor = (_within(arg, unsigned) for arg in call.args)
                result = ast.BinOp(value, ast.Mod() if name == "mod" else ast.FloorDiv(), divisor)
                return result if isinstance(divisor, ast.Constant) else ast.IfExp(divisor, result, ast.Constant(0))
            case "blank", (_, int(count)):
                return ast.Tuple([ast.Constant(0)] * count, ast.Load())
            case family, parameters if family in _ACCESSES:
                (pointer, *args), counts = call.args, [ast.Constant(n) for n in parameters if isinstance(n, int)]
                if family == "store_packed":
                    args[-1] = ast.Starred(args[-1], ast.Load())
                method = ast.Attribute(pointer, family.replace("packed", "wide"), ast.Load())
                return ast.Call(method, [*counts, *args], [])
            case family, _ if family in _MEETINGS:
                self.places.append(intrinsic)
                request = [ast.Constant(len(self.places) - 1), ast.Tuple(call.args, ast.Load())]
                return ast.Yield(ast.Tuple(request, ast.Load()))
        return call
