"""x86's instructions that multiply small integers and add neighbouring products."""

from llvmlite import ir

from hybrid.codegen.llvm.emitter import I8, I16, I32, Emitter, call_intrinsic, lanes_of, several


def native_dot(emit: Emitter, name: str, first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value | None:
    """`total` plus each lane's dot product, if there is an instruction for it."""
    features, lanes, b = emit.features, lanes_of(first), emit.builder
    if name == "dot_bytes":
        most = 16 if "avx512vnni" in features else 8 if "avxvnni" in features else 0
    else:
        most = 16 if "avx512bw" in features else 8 if "avx2" in features else 0
    if min(lanes, most) < 4:
        return None
    if lanes > most:
        halves = [range(lanes // 2), range(lanes // 2, lanes)]
        low, high = (
            native_dot(emit, name, *(emit.shuffle(x, half) for x in (first, second, total))) for half in halves
        )
        return emit.shuffle(low, range(lanes), high)
    if name == "dot_bytes":
        operands = [b.bitcast(word, several(I8, 4 * lanes)) for word in (first, second)]
        return call_intrinsic(b, f"x86.avx512.vpdpbusd.{32 * lanes}", total.type, [total, *operands], [])
    instruction = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[lanes]
    operands = [b.bitcast(word, several(I16, 2 * lanes)) for word in (first, second)]
    return b.add(total, call_intrinsic(b, instruction, several(I32, lanes), operands, []))
