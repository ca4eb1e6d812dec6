"""A module's host control, worked out ahead for one set of sizes, so that a call only gathers addresses."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, cast

import numpy as np

from hybrid.codegen.cuda.abi import STATUS, Module, Status
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import Number
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import variables
from hybrid.runtime.buffers import address
from hybrid.runtime.cuda.interface import Device, Launcher, Stream

_SPACING = 256  # between the starts of temporaries


@dataclass(frozen=True, slots=True)
class Script:
    """Each launch picks its arguments from one list: the call's words, the constants, then workspace addresses."""

    device: Device
    module: Module
    launches: tuple[tuple[Launcher, int, Callable[[list[Any]], Sequence[Any]]], ...]
    constants: tuple[Number, ...]
    offsets: tuple[int, ...]  # in the workspace, where the status record comes first if there is one
    workspace_bytes: int
    host_fault: Exception | None  # what stops the program after those launches

    def run(self, words: list[Any], stream: Stream) -> None:
        """`words` are the arrays' addresses and then the scalars. It waits only if a kernel can fault."""
        words += self.constants
        if self.workspace_bytes:
            self._run_with_workspace(words, stream)
        else:
            for launch, blocks, gather in self.launches:
                launch(blocks, gather(words), stream)
        if self.host_fault:
            raise copy.copy(self.host_fault)

    def _run_with_workspace(self, words: list[Any], stream: Stream) -> None:
        device, status = self.device, np.zeros(len(Status), np.int64) if self.module.may_fault else None
        start = device.allocate(self.workspace_bytes, stream)
        try:
            words += [start + offset for offset in self.offsets]
            if status is not None:
                device.clear(start, status.nbytes, stream)
            for launch, blocks, gather in self.launches:
                launch(blocks, gather(words), stream)
            if status is not None:
                device.download(address(status), start, status.nbytes, stream)
        finally:
            device.free(start, stream)
        if status is not None and status[Status.FAULT]:
            # With a name, the error would be in a cycle with this frame, and keep the call's arrays alive.
            raise cast(Exception, self.module.error(status.tolist()))


class LoadedModule:
    def __init__(self, module: Module, program: ir.Program, device: Device) -> None:
        self._module, self._device = module, device
        self._launchers = [device.load(kernel) for kernel in module.kernels]
        self._workspace = (STATUS,) * module.may_fault + module.temporaries
        self._given = {each: at for at, each in enumerate(program.inputs + program.outputs + program.scalars)}
        parameters = [each for kernel in module.kernels for each in kernel.parameters if self._position(each) is None]
        steering = [
            module.requires,
            *(kernel.blocks for kernel in module.kernels),
            *(extent for buffer in module.temporaries for extent in buffer.shape),
            *(each for each in parameters if not isinstance(each, ir.Buffer)),
        ]
        used = variables(steering) | variables(module.host)
        # The scalars that a script depends on. The others pass through it.
        self.deciding = [number for number, var in enumerate(program.scalars) if var in used]

    def script(self, values: Mapping[str, Number]) -> Script | None:
        """None where the module is not right for these sizes and scalars."""
        if not evaluate(self._module.requires, values):
            return None
        sizes = [b.dtype.size * math.prod(evaluate(n, values) for n in b.shape) for b in self._workspace]
        ends = np.cumsum([0, *(max(size - 1, 0) // _SPACING * _SPACING + _SPACING for size in sizes)]).tolist()
        constants: list[Number] = []

        def position(parameter: ir.Buffer | ir.Expr, value: Any) -> int:
            if (given := self._position(parameter)) is not None:
                return given
            if isinstance(parameter, ir.Buffer):
                return self._workspace.index(parameter) - len(self._workspace)
            constants.append(value)
            return len(self._given) + len(constants) - 1

        launches, fault = [], None
        try:
            for number, blocks, arguments in self._module.launches(values):
                positions = list(map(position, self._module.kernels[number].parameters, arguments))
                launches.append((self._launchers[number], blocks, _gatherer(positions)))
        except Exception as error:  # one of the program's own, of any built-in class
            fault = error.with_traceback(None)
        return Script(self._device, self._module, tuple(launches), tuple(constants), tuple(ends[:-1]), ends[-1], fault)

    def _position(self, parameter: ir.Buffer | ir.Expr) -> int | None:
        """Among a call's words, for a parameter that is one of them as it stands."""
        if isinstance(parameter, ir.Cast) and isinstance(inner := parameter.value, ir.Var):
            is_exact = inner.dtype.is_float == parameter.dtype.is_float and inner.dtype.size < parameter.dtype.size
            parameter = inner if is_exact and not inner.dtype.is_float else parameter
        return self._given.get(parameter) if isinstance(parameter, ir.Buffer | ir.Var) else None


def _gatherer(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*positions) if len(positions) > 1 else lambda words: [words[at] for at in positions]
