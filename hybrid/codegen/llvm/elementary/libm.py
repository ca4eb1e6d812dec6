"""Calls to the C maths library, one per lane. Both functions may leave the builder in a new block."""

from llvmlite import ir

from hybrid.codegen.llvm.elementary.lanes import SINGLE, Lanes, where
from hybrid.codegen.llvm.emitter import I32, call_external, call_intrinsic


def call(name: str, *args: Lanes) -> Lanes:
    """The C function `name`, or its float32 twin, of every lane."""
    x = args[0]
    builder = x.builder
    symbol = f"{name}f" if x.format is SINGLE else name
    if not x.is_vector:
        return x.wrap(call_external(builder, symbol, x.element, [arg.value for arg in args]))

    # A loop over memory keeps the code the same size for any number of lanes.
    slots = [_spill(arg) for arg in args]
    before = builder.block
    loop, after = builder.append_basic_block(f"{name}.lane"), builder.append_basic_block(f"{name}.done")
    builder.branch(loop)
    builder.position_at_end(loop)
    lane = builder.phi(I32)
    elements = [builder.gep(slot, [lane]) for slot in slots]
    operands = [builder.load(element) for element in elements]
    builder.store(call_external(builder, symbol, x.element, operands), elements[0])
    following = builder.add(lane, I32(1))
    lane.add_incoming(I32(0), before)
    lane.add_incoming(following, loop)
    builder.cbranch(builder.icmp_unsigned("<", following, I32(x.count)), loop, after)
    builder.position_at_end(after)
    return x.wrap(builder.load(builder.bitcast(slots[0], x.value.type.as_pointer()), align=x.format.width // 8))


def call_where(rare: Lanes, name: str, x: Lanes, otherwise: Lanes) -> Lanes:
    """`name` of x in the `rare` lanes, behind a branch that is skipped when there are none."""
    builder = x.builder
    needed = rare.value
    if rare.is_vector:
        needed = call_intrinsic(builder, "vector.reduce.or", rare.element, [needed], [needed.type])
    before = builder.block
    with builder.if_then(needed, likely=False):
        patched = where(rare, call(name, x), otherwise)
        slow = builder.block
    result = builder.phi(x.value.type)
    result.add_incoming(otherwise.value, before)
    result.add_incoming(patched.value, slow)
    return x.wrap(result)


def _spill(x: Lanes) -> ir.Value:
    # Anywhere but in the entry block, the slot would grow the stack on every trip of an enclosing loop.
    builder = x.builder
    with builder.goto_entry_block():
        slot = builder.alloca(x.element, I32(x.count))
    builder.store(x.value, builder.bitcast(slot, x.value.type.as_pointer()), align=x.format.width // 8)
    return slot
