"""From a frontend's program to a GPU's binaries: the order of the stages, and what the disk cache keeps of each."""

from dataclasses import dataclass

from hybrid.codegen.cuda.abi import Kernel, Module
from hybrid.codegen.cuda.generate import generate
from hybrid.ir.nodes import Program
from hybrid.planning.gpu.planner import plan
from hybrid.planning.targets import Gpu
from hybrid.runtime import cache, native
from hybrid.runtime.builds import Plan
from hybrid.runtime.cuda import toolchain
from hybrid.runtime.cuda.device import Device
from hybrid.runtime.planning import prepared, recorded
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes


@dataclass(frozen=True)
class DeviceBuild(Plan):
    """A program planned for a GPU, as source. Making it needs no CUDA library."""

    module: Module
    capability: tuple[int, int]

    @property
    def ptx(self) -> str:
        return "\n\n".join(binary(kernel, self.capability).ptx for kernel in self.module.kernels)

    def general_module(self) -> Module:
        """The variant that assumes nothing of sizes and alignment."""
        with native.compiling():
            return cache.remembered(
                "general " + cache.spelled(self.scheduled),
                lambda: generate(run_passes(self.scheduled, AFTER_SCHEDULING), general=True),
            )


def description(device: Device | None) -> Gpu:
    """What the planner is told. With no device, that is an H100."""
    return Gpu() if device is None else Gpu(multiprocessors=device.multiprocessors)


def find_or_build(program: Program, device: Device | None) -> DeviceBuild:
    gpu, capability = description(device), device.capability if device else (9, 0)

    def build() -> DeviceBuild:
        unscheduled = prepared(program)
        schedule = plan(unscheduled, gpu)
        module = generate(run_passes(schedule.program, AFTER_SCHEDULING))
        shared = recorded(unscheduled, schedule.steps, schedule.program)
        return DeviceBuild(**vars(shared), module=module, capability=capability)

    with native.compiling():
        return cache.compiled(program, (gpu, capability), build)


def binary(kernel: Kernel, capability: tuple[int, int]) -> toolchain.Binary:
    with native.compiling():
        key = repr((kernel, capability, toolchain.version()))
        return cache.remembered(key, lambda: toolchain.assemble(kernel, capability))
