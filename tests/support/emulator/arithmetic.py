"""PTX's instructions on registers, as C, after the PTX manual.

Each function takes the translator and an instruction's `Form`, and gives a C statement. It takes from the form every
modifier that it honours, and one that is left over is an error.
"""

from tests.support.emulator.syntax import Unsupported

ROUNDINGS = ("rn", "rz", "rm", "rp")
FORMATS = {"f16": "HALF", "bf16": "BFLOAT", "f32": "SINGLE", "f64": "DOUBLE"}
_ORDERINGS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED_ORDERINGS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_OPPOSITES = {"ltu": ">=", "leu": ">", "gtu": "<=", "geu": "<"}
_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_ON_INTEGERS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "not": "~{0}",
    "cnot": "!{0}",
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _LOGIC.items()},
}
_APPROXIMATE = ("ex2", "lg2", "sin", "cos", "tanh", "rsqrt")


def width(kind):
    return 8 if kind == "pred" else int(kind.lstrip("bfsu"))


def as_bits(kind):
    return kind if kind == "pred" else f"u{width(kind)}"


def _float_operands(code, form, kind, operands):
    if kind not in ("f32", "f64"):
        raise Unsupported(f"arithmetic on {kind}")
    flush = "ptx_flush" if form.take("ftz") and kind == "f32" else ""
    return [f"{flush}({code.value(operand, kind)})" for operand in operands], flush


def arithmetic(code, form):
    (kind,), (target, *operands) = form.kinds, form.operands
    if kind in FORMATS:
        return code.assign(target, kind, _on_floats(code, form, kind, operands))
    name, values = form.name, [code.value(operand, kind) for operand in operands]
    if name in ("mul", "mad"):
        return _multiply(code, form, kind, *values[:2])
    if name in ("div", "rem"):  # dividing by zero gives any value, and neither that nor overflow traps
        a, b = values
        by_minus_one = f"{b} == -1 ? {f'-{a}' if name == 'div' else 0} : " if kind[0] == "s" else ""
        return code.assign(target, kind, f"!{b} ? -1 : {by_minus_one}{a} {'/' if name == 'div' else '%'} {b}")
    if form.take("cc"):
        return _with_carry(code, form, sets=True)
    return code.assign(target, kind, _ON_INTEGERS["cnot" if (name, kind) == ("not", "pred") else name].format(*values))


def _on_floats(code, form, kind, operands):
    is_coarse = kind == "f64" and "ftz" in form.modifiers  # such an approximation gives the upper word alone
    name, (values, flush) = form.name, _float_operands(code, form, kind, operands)
    canonical, suffix = ("ptx_canonical", "f") if kind == "f32" else ("", "")
    if name in ("min", "max"):
        a, b = values
        return f"{canonical}(ptx_extreme({a}, {b}, {int(name == 'max')}, {int(bool(form.take('NaN')))}))"
    if name in ("neg", "abs", "copysign"):
        return (
            f"-{values[0]}"
            if name == "neg"
            else f"__builtin_{name.replace('abs', 'fabs')}{suffix}({', '.join(values[::-1])})"
        )
    rounding = form.take(*ROUNDINGS, "approx", "full")
    if name in _APPROXIMATE:
        result = f"{canonical}(ptx_{name}({values[0]}))"
    else:
        name, values = ("div", ["1", *values]) if name == "rcp" else (name.replace("mad", "fma"), values)
        mode = rounding.upper() if rounding in ROUNDINGS else "RN"
        if kind == "f32" and mode == "RN" and name in ("add", "sub", "mul", "fma"):
            result = f"ptx_{name}({', '.join(values)})"
        else:
            result = f"ptx_rounded_{kind}({name.upper()}, {mode}, {', '.join([*values, '0', '0'][:3])})"
    if is_coarse:
        result = f"(Register){{.u64 = (Register){{.f64 = {result}}}.u64 >> 32 << 32}}.f64"
    return f"{'ptx_saturate' if form.take('sat') else ''}({flush}({result}))"


def _product(form, kind, a, b):
    part, bits = form.take("lo", "hi", "wide"), width(kind)
    double = f"{kind[0]}{2 * bits}".upper() if bits < 64 else "__int128" if kind[0] == "s" else "unsigned __int128"
    products = {"lo": f"{a} * {b}", "hi": f"({double}){a} * {b} >> {bits}", "wide": f"({double}){a} * {b}"}
    return products[part], double.lower() if part == "wide" else kind


def _multiply(code, form, kind, a, b):
    if form.take("cc"):
        return _with_carry(code, form, sets=True)
    product, kind = _product(form, kind, a, b)
    addend = "".join(f" + {code.value(operand, kind)}" for operand in form.operands[3:])
    return code.assign(form.operands[0], kind, f"({product}){addend}")


def _with_carry(code, form, sets=False):
    """`add.cc`, `addc` and their kin. After a subtraction the flag holds the borrow."""
    (kind,), (target, *operands), carry = form.kinds, form.operands, code.carry
    unsigned, sign = as_bits(kind), "-" if form.name.startswith("sub") else "+"
    first = code.value(operands[0], kind)
    if form.name.startswith("mad"):
        first, _ = _product(form, kind, first, code.value(operands[1], kind))
    total = f"(unsigned __int128)({unsigned.upper()})({first}) {sign} {code.value(operands[-1], unsigned)}"
    total += f" {sign} {carry}" if form.name.endswith("c") else ""
    flag = f"{carry} = total >> {width(kind)} & 1;" if sets or form.take("cc") else ""
    return f"{{ unsigned __int128 total = {total}; {code.assign(target, unsigned, 'total')} {flag} }}"


def shift(code, form):
    (kind,), (target, a, b) = form.kinds, form.operands
    value, places, bits = code.value(a, kind), code.value(b, "u32"), width(kind)
    beyond = f"{value} >> {bits - 1}" if form.name == "shr" and kind[0] == "s" else "0"
    return code.assign(
        target, kind, f"{places} < {bits} ? {value} {'<<' if form.name == 'shl' else '>>'} {places} : {beyond}"
    )


def funnel_shift(code, form):
    low, high, places = (code.value(operand, "u32") for operand in form.operands[1:])
    places = {"wrap": f"({places} & 31)", "clamp": f"({places} < 32 ? {places} : 32)"}[form.take("wrap", "clamp")]
    shifted = {"l": f"<< {places} >> 32", "r": f">> {places}"}[form.take("l", "r")]
    return code.assign(form.operands[0], "u32", f"((U64){high} << 32 | {low}) {shifted}")


def on_bits(code, form):
    (kind,), (target, *operands) = form.kinds, form.operands
    whole = 2 if form.name == "bfi" else 1  # the operands after these are 32 bits wide
    values = ", ".join(code.value(each, as_bits(kind) if n < whole else "u32") for n, each in enumerate(operands))
    bits = width(kind)
    if form.name == "bfind" and kind[0] == "u":
        found = f"{bits} - ptx_bit_length({values})" if form.take("shiftamt") else f"ptx_bit_length({values}) - 1"
        return code.assign(target, "u32", f"{values} ? {found} : -1")
    kind, result = {
        "popc": ("u32", f"ptx_popc({values})"),
        "clz": ("u32", f"{bits} - ptx_bit_length({values})"),
        "brev": (kind, f"ptx_brev({values}, {bits})"),
        "bfe": (kind, f"ptx_bfe({values}, {bits}, {int(kind[0] == 's')})"),
        "bfi": (kind, f"ptx_bfi({values}, {bits})"),
        "prmt": (kind, f"ptx_prmt({values})"),
        "lop3": (kind, f"ptx_lop3({values})"),
    }[form.name]
    return code.assign(target, kind, result)


def dot_product(code, form):
    target, a, b, c = form.operands
    count, first = (4, 0) if form.name == "dp4a" else (2, {"lo": 0, "hi": 2}[form.take("lo", "hi")])

    def part(operand, kind, bits, number):
        return f"({kind[0].upper()}{bits})({code.value(operand, 'u32')} >> {bits * number})"

    terms = [f"{part(a, form.kinds[0], 32 // count, n)} * {part(b, form.kinds[1], 8, first + n)}" for n in range(count)]
    return code.assign(target, "u32", " + ".join([code.value(c, "u32"), *terms]))


def compare(code, form):
    (kind,), (targets, *operands) = form.kinds, form.operands
    test = form.take(*_ORDERINGS, *_UNSIGNED_ORDERINGS, *_OPPOSITES, "equ", "neu", "num", "nan")
    if kind in FORMATS:
        (a, b), _ = _float_operands(code, form, kind, operands[:2])
        differs, unordered = f"({a} < {b} || {a} > {b})", f"({a} != {a} || {b} != {b})"
        tests = {"ne": differs, "equ": f"!{differs}", "neu": f"{a} != {b}", "nan": unordered, "num": f"!{unordered}"}
        tests |= {name: f"!({a} {sign} {b})" for name, sign in _OPPOSITES.items()}
    else:
        (a, b), tests = (code.value(operand, kind) for operand in operands[:2]), {}
    result = tests.get(test) or f"{a} {_ORDERINGS[_UNSIGNED_ORDERINGS.get(test, test)]} {b}"
    logic = form.take(*_LOGIC)
    rest = f" {_LOGIC[logic]} {code.value(operands[2], 'pred')}" if logic else ""
    if "|" not in targets:
        return code.assign(targets, "pred", f"({result}){rest}")
    return code.assign_all(targets.split("|"), "pred", [f"({result}){rest}", f"!({result}){rest}"])


def classify(code, form):
    tests = {"finite": "__builtin_isfinite", "infinite": "!!__builtin_isinf", "notanumber": "__builtin_isnan"}
    return code.assign(
        form.operands[0], "pred", f"{tests[form.take(*tests)]}({code.value(form.operands[1], *form.kinds)})"
    )


def select(code, form):
    kind, (target, a, b, condition) = as_bits(*form.kinds), form.operands
    return code.assign(target, kind, f"{code.value(condition, 'pred')} ? {code.value(a, kind)} : {code.value(b, kind)}")


def move(code, form):
    kind, (target, source) = as_bits(*form.kinds), form.operands
    if isinstance(target, list):
        bits = width(kind) // len(target)
        return code.assign_all(
            target, f"u{bits}", [f"{code.value(source, kind)} >> {bits * n}" for n in range(len(target))]
        )
    if isinstance(source, list):
        bits = width(kind) // len(source)
        return code.assign(
            target, kind, " | ".join(f"(U64){code.value(x, f'u{bits}')} << {bits * n}" for n, x in enumerate(source))
        )
    return code.assign(target, kind, code.value(source, kind))


def convert(code, form):
    (to, of), (target, *sources) = form.kinds, form.operands
    whole, rounding = form.take("rni", "rzi", "rmi", "rpi"), (form.take(*ROUNDINGS) or "rn").upper()
    flushes, saturates = form.take("ftz"), to in FORMATS and form.take("sat")

    def exact(source):
        value = (
            f"ptx_widen({code.value(source, 'u16')}, {FORMATS[of]})"
            if of in ("f16", "bf16")
            else code.value(source, of)
        )
        value = f"ptx_flush({value})" if flushes and of == "f32" else value
        value = f"ptx_whole({value}, {whole[:2].upper()})" if whole else value
        return f"ptx_saturate({value})" if saturates else value

    if to.endswith("x2"):
        high, low = (f"ptx_narrow({exact(source)}, {FORMATS[to[:-2]]}, {rounding})" for source in sources)
        return code.assign(target, "u32", f"{high} << 16 | {low}")
    value = exact(*sources)
    if to not in FORMATS:  # a register that is wider than the type gets the value's sign
        if of in FORMATS:
            value = f"ptx_to_integer({value}, {width(to)}, {int(to[0] == 's')}, {int(of == 'f64')})"
        return code.assign(target, "u64", f"({to.upper()}){value}")
    if rounding != "RN" or width(to) == 16:
        if flushes and to == "f32":
            raise Unsupported("ftz with a directed rounding")
        return code.assign(target, as_bits(to), f"ptx_narrow({value}, {FORMATS[to]}, {rounding})")
    return code.assign(
        target, to, f"{'ptx_flush' if flushes else ''}(ptx_canonical({value}))" if to == "f32" else value
    )


INSTRUCTIONS = {
    **dict.fromkeys(
        [*_ON_INTEGERS, *_APPROXIMATE, "mul", "mad", "fma", "div", "rem", "rcp", "sqrt", "copysign"], arithmetic
    ),
    **dict.fromkeys(["addc", "subc", "madc"], _with_carry),
    **dict.fromkeys(["popc", "clz", "bfind", "brev", "bfe", "bfi", "prmt", "lop3"], on_bits),
    **dict.fromkeys(["shl", "shr"], shift),
    **dict.fromkeys(["dp2a", "dp4a"], dot_product),
    "shf": funnel_shift,
    "setp": compare,
    "testp": classify,
    "selp": select,
    "mov": move,
    "cvt": convert,
}
