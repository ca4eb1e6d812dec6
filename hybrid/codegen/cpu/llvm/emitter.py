"""Where the CPU's instructions are its own."""

from llvmlite import ir

from hybrid.codegen.cpu.llvm.dot_products import native_dot
from hybrid.codegen.llvm import elementary
from hybrid.codegen.llvm.emitter import Emitter, call_intrinsic, lanes_of, llvm_type
from hybrid.ir.dtypes import DType


class CpuEmitter(Emitter):
    def elementary(self, name: str, *args: ir.Value) -> ir.Value:
        return elementary.emit(name, self.builder, args, self.features)

    def dot_product(self, name: str, first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value | None:
        return native_dot(self, name, first, second, total)

    def saturated(self, value: ir.Value, target: DType) -> ir.Value | None:
        if lanes_of(value) > 1:
            return None  # on x86 LLVM takes the vector form of the intrinsic apart, lane by lane
        name, to = "fptosi.sat" if target.is_signed else "fptoui.sat", llvm_type(target)
        return call_intrinsic(self.builder, name, to, [value], [to, value.type])
