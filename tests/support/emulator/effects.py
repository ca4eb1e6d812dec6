"""PTX's instructions that use memory, meet other threads or jump, as C. They are written as in `arithmetic`."""

import re

from tests.support.emulator.arithmetic import as_bits, width
from tests.support.emulator.syntax import Unsupported

_WINDOWS = {"global": "0", "const": "0", "shared": "SHARED_WINDOW", "local": "LOCAL_WINDOW"}
_CACHE_HINTS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt")
_PREFETCHES = ("L2::64B", "L2::128B", "L2::256B")
_WHOLE_WARP = "0xFFFFFFFF"
_UPDATES = {
    "add": "old + {0}",
    "and": "old & {0}",
    "or": "old | {0}",
    "xor": "old ^ {0}",
    "min": "old < {0} ? old : {0}",
    "max": "old > {0} ? old : {0}",
    "inc": "old >= {0} ? 0 : old + 1",
    "exch": "{0}",
    "cas": "old == {0} ? {1} : old",
}
_MMA_FORMATS = {"f16": "HALF", "bf16": "BFLOAT", "tf32": "TF32", "s8": "SIGNED_BYTE", "u8": "UNSIGNED_BYTE"}
_MMA_SHAPES = {  # m and k, by the operands' width
    8: {"m8n8k16": (8, 16), "m16n8k16": (16, 16), "m16n8k32": (16, 32)},
    16: {"m16n8k8": (16, 8), "m16n8k16": (16, 16)},
    32: {"m16n8k4": (16, 4), "m16n8k8": (16, 8)},
}


def _space(form):
    return (form.take(*_WINDOWS, "param", "shared::cta") or "generic").removesuffix("::cta")


def _place(code, form, space, operand, size, use):
    """A pointer into the host's memory, once the access has been checked."""
    if space == "param":
        return code.address(operand)
    return f"ptx_{space.replace('const', 'global')}({code.address(operand)}, {size}, {use}, {form.line})"


def load_or_store(code, form):
    is_load, (kind,) = form.name != "st", form.kinds
    registers, where = form.operands if is_load else form.operands[::-1]
    registers = registers if isinstance(registers, list) else [registers]
    form.take(f"v{len(registers)}"), form.take(*_CACHE_HINTS), form.take(*_PREFETCHES), form.take("volatile")
    use = "READ_ONLY" if form.take("nc") else "READ" if is_load else "WRITE"
    kind = kind if kind[0] == "s" else as_bits(kind)
    space, size, used = _space(form), width(kind) // 8, dict(enumerate(registers))
    access = f"place = (void *){_place(code, form, space, where, len(used) * size, use)};"
    if is_load and len(used) > 1 and not all(map(code.is_read, registers)):
        # NVVM widens three neighbouring loads to four. What it never uses may be rubbish, or lie beyond a buffer.
        used = {n: register for n, register in used.items() if code.is_read(register)}
        access = f"ptx_aligned({code.address(where)}, {len(registers) * size}, {form.line});"
        for at in (n * size for n in used):
            access += f"place = (U8 *){_place(code, form, space, f'{where[:-1]}+{at}]', size, use)} - {at};"
    cells = {f"(({kind.upper()} *)place)[{n}]": register for n, register in used.items()}
    if is_load:  # a register that is wider than the type gets the value's sign
        return access + " ".join(code.assign(register, "u64", cell) for cell, register in cells.items())
    return access + " ".join(f"{cell} = {code.value(register, kind)};" for cell, register in cells.items())


def atomic(code, form):
    (kind,), space, operation = form.kinds, _space(form), form.take(*_UPDATES)
    target, where, *operands = form.operands if form.name == "atom" else ["_", *form.operands]
    form.take("relaxed"), form.take("gpu", "sys")
    kind, values = kind.replace("b", "u"), [code.value(operand, kind) for operand in operands]
    new = _UPDATES[operation].format(*values)
    if kind == "f32" and operation == "add":
        flush = "" if space == "shared" else "ptx_flush"
        new = f"{flush}(ptx_add({flush}(old), {flush}({values[0]})))"
    place = _place(code, form, space, where, width(kind) // 8, "SWAP" if operation == "cas" else "ATOMIC")
    return f"{{ {kind.upper()} *cell = {place}, old = *cell; *cell = {new}; {code.assign(target, kind, 'old')} }}"


def convert_address(code, form):
    (kind,), (target, source) = form.kinds, form.operands
    return code.assign(
        target, kind, f"{code.value(source, kind)} {'-' if form.take('to') else '+'} {_WINDOWS[_space(form)]}"
    )


def copy_async(code, form):
    form.need("async")
    match form.take("commit_group", "wait_group", "wait_all", "ca", "cg"), form.operands:
        case "commit_group", []:
            return "ptx_commit_group();"
        case "wait_group", [pending]:
            return f"ptx_wait_group({int(pending, 0)});"
        case "wait_all", []:
            return "ptx_commit_group(); ptx_wait_group(0);"
        case "ca" | "cg", [target, source, size, *rest] if len(rest) < 2:
            form.need("shared", "shared::cta"), form.need("global"), form.take(*_PREFETCHES)
            read = size
            if rest:  # the number of bytes to read, or a predicate that says to read none
                read = (
                    f"{code.value(*rest, 'pred')} ? 0 : {size}"
                    if code.is_predicate(*rest)
                    else code.value(*rest, "u32")
                )
            return f"ptx_copy_async({code.address(target)}, {code.address(source)}, {size}, {read}, {form.line});"
    raise Unsupported("this kind of copy")


def _meet(code, form, collective, members, given):
    """`given` has a type and a value for each place in the thread's `given`."""
    brought = " ".join(f"t->given[{n}].{kind} = {value};" for n, (kind, value) in given.items())
    return f"{brought} ptx_meet({collective}, {members}, {form.line}); {code.suspend()}"


def barrier(code, form):
    if form.take("warp"):
        form.need("sync")
        return _meet(code, form, "WARP_BARRIER", code.value(*form.operands, "u32"), {})
    form.take("cta")
    collective = "ALIGNED_BARRIER" if form.take("aligned") or form.name == "bar" else "BARRIER"
    match form.take("sync", "red"), form.operands:
        case "sync", ["0"]:
            return _meet(code, form, collective, _WHOLE_WARP, {0: ("u8", 0)})
        case "red", [target, "0", vote]:
            results = {"popc": "t->got[0].u32", "or": "t->got[0].u32 != 0", "and": "t->got[0].u32 == t->got[1].u32"}
            meeting = _meet(code, form, collective, _WHOLE_WARP, {0: ("u8", code.value(vote, "pred"))})
            return meeting + code.assign(target, *form.kinds, results[form.take(*results)])
    raise Unsupported("a barrier other than the whole block's barrier 0")


def vote(code, form):
    form.need("sync")
    (target, mine, members), ballot, voters = form.operands, "t->got[0].u32", "t->got[1].u32"
    results = {
        "ballot": ballot,
        "any": f"{ballot} != 0",
        "all": f"{ballot} == {voters}",
        "uni": f"!{ballot} || {ballot} == {voters}",
    }
    meeting = _meet(code, form, "VOTE", code.value(members, "u32"), {0: ("u8", code.value(mine, "pred"))})
    return meeting + code.assign(target, *form.kinds, results[form.take(*results)])


def shuffle(code, form):
    form.need("sync")
    (target, _, in_range), (*values, members) = (
        form.operands[0].partition("|"),
        [code.value(x, "u32") for x in form.operands[1:]],
    )
    collective = f"SHUFFLE_{form.need('up', 'down', 'bfly', 'idx').upper()}"
    meeting = _meet(code, form, collective, members, {n: ("u32", value) for n, value in enumerate(values)})
    return meeting + code.assign(target, "u32", "t->got[0].u32") + code.assign(in_range or "_", "pred", "t->got[1].u8")


def _received(code, targets):
    return " ".join(code.assign(target, "u32", f"t->got[{n}].u32") for n, target in enumerate(targets))


def load_matrices(code, form):
    targets, row = form.operands
    (
        form.need("sync"),
        form.need("aligned"),
        form.need("m8n8"),
        form.need(f"x{len(targets)}"),
        form.need("shared", "shared::cta"),
    )
    given = {0: ("u64", code.address(row)), 1: ("u32", len(targets)), 2: ("u32", int(bool(form.take("trans"))))}
    return _meet(code, form, "LDMATRIX", _WHOLE_WARP, given) + _received(code, targets)


def multiply_matrices(code, form):
    (result, a_kind, b_kind, addend), (targets, a, b, c) = form.kinds, form.operands
    if result != addend or result not in ("f32", "s32") or form.modifiers[-2:] != ["row", "col"]:
        raise Unsupported("this accumulator or layout")
    form.need("sync"), form.need("aligned"), form.need("row"), form.need("col")
    shapes = _MMA_SHAPES[int(re.sub(r"\D", "", a_kind))]
    given = dict(enumerate([*shapes[form.need(*shapes)], _MMA_FORMATS[a_kind], _MMA_FORMATS[b_kind]], 10))
    for first, fragment in ((0, a), (4, b), (6, c)):
        given |= {n: code.value(register, "u32") for n, register in enumerate(fragment, first)}
    return _meet(code, form, "MMA", _WHOLE_WARP, {n: ("u32", x) for n, x in given.items()}) + _received(code, targets)


def jump(code, form):
    form.take("uni")
    match form.name, form.operands:
        case "bra", [label]:
            return f"goto {code.label(label)};"
        case "call", ["__assertfail", [message, *_]]:
            return f"ptx_assertfail(*(char **){code.value(message, 'u64')}, {form.line});"
        case "call", [list(results), name, list(arguments)]:
            return code.call(name, arguments, results)
        case "call", [name, list(arguments)]:
            return code.call(name, arguments, [])
        case "ret", []:
            return code.leave()
    return {"exit": "return;", "trap": f"ptx_trap({form.line});"}[form.name]


INSTRUCTIONS = {
    **dict.fromkeys(["ld", "ldu", "st"], load_or_store),
    **dict.fromkeys(["atom", "red"], atomic),
    **dict.fromkeys(["bar", "barrier"], barrier),
    **dict.fromkeys(["bra", "call", "ret", "exit", "trap"], jump),
    "cvta": convert_address,
    "cp": copy_async,
    "vote": vote,
    "shfl": shuffle,
    "ldmatrix": load_matrices,
    "mma": multiply_matrices,
}
