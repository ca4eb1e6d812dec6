"""The elementary functions, compiled on their own and swept against a reference of higher precision."""

import ctypes
import functools
import math

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from hybrid.codegen.llvm.elementary import emit
from hybrid.codegen.llvm.emitter import call_intrinsic
from tests.ir.test_operators import WITHIN_4_ULP, assert_agrees_beside_one

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

HOST = frozenset(name for name, enabled in llvm.get_host_cpu_features().items() if enabled)
TARGETS = {"host": HOST, "avx2": frozenset({"avx2", "fma"}), "sse2": frozenset({"sse2"})}
BINARY = {"pow", "atan2", "hypot", "logaddexp"}
LONGEST = 256
INDEX = ir.IntType(64)

every_name = pytest.mark.parametrize("name", sorted(WITHIN_4_ULP.keys() - {"tgamma"}))  # which has no wider reference
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
every_target = pytest.mark.parametrize("target", TARGETS)


def build_loop(name, dtype, lanes, features):
    """A module with `loop(vectors, out, *inputs)`."""
    element = ir.FloatType() if dtype is np.float32 else ir.DoubleType()
    type_ = ir.VectorType(element, lanes) if lanes > 1 else element
    module = ir.Module()
    pointers = [ir.PointerType()] * (3 if name in BINARY else 2)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INDEX, *pointers]), "loop")
    entry, body, done = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(INDEX)
    out, *inputs = (builder.gep(pointer, [index], source_etype=type_) for pointer in function.args[1:])
    args = [builder.load(pointer, typ=type_, align=4) for pointer in inputs]
    builder.store(emit(name, builder, args, features), out, align=4)
    following = builder.add(index, INDEX(1))
    index.add_incoming(INDEX(0), entry)
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, function.args[0]), body, done)
    ir.IRBuilder(done).ret_void()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed


@functools.cache
def compile_loop(name, dtype, lanes, target):
    features = TARGETS[target]
    if not features <= HOST:
        pytest.skip(f"the host cannot run {target}")
    flags = ",".join(f"+{feature}" for feature in sorted(features))
    machine = llvm.Target.from_default_triple().create_target_machine(features=flags, jit=True)
    module = build_loop(name, dtype, lanes, features)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def run(name, args, lanes=16, target="host"):
    size = len(args[0])
    padded = [np.resize(arg, size + -size % lanes) for arg in args]
    out = np.empty_like(padded[0])
    address = compile_loop(name, out.dtype.type, lanes, target).get_function_address("loop")
    loop = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(args)))(address)
    loop(len(out) // lanes, out.ctypes.data, *(arg.ctypes.data for arg in padded))
    return out[:size]


def reference(name, args):
    if name in ("erf", "erfc"):
        return np.array([getattr(math, name)(x) for x in args[0].tolist()])
    wide = np.float64 if args[0].dtype == np.float32 else np.longdouble
    function = (lambda x: 1 / (1 + np.exp(-x))) if name == "sigmoid" else getattr(np, name)
    return function(*(arg.astype(wide) for arg in args))


def ulp_errors(got, exact):
    """Infinite for a wrong sign, or a NaN out of place. An infinity counts as the number after the largest."""
    info = np.finfo(got.dtype)
    top = exact.dtype.type(info.max)
    last_place = np.ldexp(exact.dtype.type(1), np.frexp(np.clip(abs(exact), info.tiny, top))[1] - 1 - info.nmant)
    errors = abs(np.clip(got, -top, top) - np.clip(exact, -top, top)) / last_place
    errors += np.isinf(got) != np.isinf(exact.astype(got.dtype))
    errors[np.isnan(errors) | (np.signbit(got) != np.signbit(exact))] = np.inf
    errors[((exact == 0) | np.isinf(exact)) & (got != exact.astype(got.dtype))] = np.inf
    errors[np.isnan(got) & np.isnan(exact)] = 0
    return errors


def special_values(dtype):
    info = np.finfo(dtype)
    edges = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 0.75, 1, 1.5, 2, 3, 2**20, 2**info.nmant, info.max]
    edges += [2 ** (info.nmant + 1), np.log(info.max), np.log(info.smallest_subnormal), info.maxexp, np.inf, np.nan]
    edges = np.array(edges, dtype)
    edges = np.concatenate([edges, np.nextafter(edges, dtype(0)), np.nextafter(edges, dtype(np.inf))])
    return np.concatenate([edges, -edges])


def sample(name, dtype, size, seed=0):
    rng = np.random.default_rng(seed)
    special = special_values(dtype)

    def any_bits():
        return np.frombuffer(rng.bytes(size * special.itemsize), dtype)

    def within(radius):
        return rng.uniform(-radius, radius, size).astype(dtype)

    near_one = 1 + within(1) * np.exp2(-abs(within(np.finfo(dtype).nmant)))
    if name not in BINARY:
        quarter_turns = (rng.integers(1, 700_000, size) * (np.pi / 2)).astype(dtype)
        ranges = [within(radius) for radius in (0.5, 2, 7, 20, 110, 1100, 2**21)]
        return [np.concatenate([special, any_bits(), near_one, quarter_turns, *ranges])]
    pairs = [[grid.ravel() for grid in np.meshgrid(special, special)], (any_bits(), any_bits())]
    pairs += [(within(3), within(3)), (within(10), np.rint(within(50)))]
    # Exponents that spread the powers over the whole range, where errors in the logarithm are magnified most.
    for base in (abs(any_bits()), abs(within(3)), near_one):
        pairs.append((base, within(1.1 * np.finfo(dtype).maxexp) / np.log2(base)))
    return [np.concatenate(column) for column in zip(*pairs, strict=True)]


@functools.cache
def sweep(name, dtype):
    args = sample(name, dtype, 6000)
    return args, reference(name, args)


def assert_same_bits(got, expected):
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(expected) | np.isnan(expected))


@pytest.fixture(autouse=True)
def quiet_floats():
    with np.errstate(all="ignore"):
        yield


@every_target
@every_dtype
@every_name
def test_within_4_ulp(name, dtype, target):
    args, exact = sweep(name, dtype)
    got = run(name, args, target=target)
    errors = ulp_errors(got, exact)
    worst = errors.argmax()
    assert errors[worst] <= 4, f"{name}{[arg[worst] for arg in args]} is {exact[worst]}, not {got[worst]}"


@every_target
@every_dtype
def test_logaddexp(dtype, target):
    args, exact = sweep("logaddexp", dtype)
    assert_agrees_beside_one(run("logaddexp", args, target=target), exact.astype(dtype))
    x = np.linspace(-80, 80, 1001, dtype=dtype)  # nothing cancels in a softplus
    assert ulp_errors(run("logaddexp", [x, 0 * x], target=target), reference("logaddexp", [x, 0 * x])).max() <= 4


@every_target
@every_dtype
@every_name
def test_scalars_match_vectors(name, dtype, target):
    args, _ = sweep(name, dtype)
    assert_same_bits(run(name, args, 1, target), run(name, args, target=target))


@pytest.mark.parametrize("lanes", [2, 4, 8, LONGEST])
@every_dtype
@pytest.mark.parametrize("name", ["exp", "log", "sin", "erfc"])
def test_any_vector_length(name, dtype, lanes):
    args, _ = sweep(name, dtype)
    assert_same_bits(run(name, args, lanes), run(name, args))


@every_target
@every_dtype
def test_exact_results(dtype, target):
    def check(name, args, expected):
        got = run(name, [np.array(arg, dtype) for arg in args], target=target)
        np.testing.assert_array_equal(got, np.array(expected, dtype))

    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    check("exp2", [exponents], np.ldexp(1.0, exponents))
    check("log2", [np.ldexp(1.0, exponents)], exponents)
    check("log10", [[10.0**n for n in range(23)]], range(23))
    powers = [(x, y, x**y) for x in range(-100, 100) for y in range(53) if abs(x**y) < 2 ** (info.nmant + 1)]
    bases, exponents, results = zip(*powers, strict=True)
    check("pow", [bases, exponents], results)
    check("cbrt", [np.arange(-250, 250) ** 3], np.arange(-250, 250))
    check("hypot", [[3, -5, 0, np.inf], [4, 12, -7.1, np.nan]], [5, 13, 7.1, np.inf])
    check("cosh", [[0]], [1])
    ends = [[-np.inf, -1e4, 0, 1e4, np.inf]]
    check("exp", ends, [0, 0, 1, np.inf, np.inf])
    check("sigmoid", ends, [0, 0, 0.5, 1, 1])
    check("tanh", ends, [-1, -1, 0, 1, 1])
    check("erf", ends, [-1, -1, 0, 1, 1])


@every_dtype
@pytest.mark.parametrize("name", ["tanh", "sigmoid", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(name, dtype):
    args, _ = sweep(name, dtype)
    assert not (abs(run(name, args)) > 1).any()


@every_dtype
@every_name
def test_neon_uses_no_x86_instructions(name, dtype):
    assert "llvm.x86" not in str(build_loop(name, dtype, 16, frozenset({"neon"})))


def test_call_intrinsic_mangles_and_declares_once():
    vector, mask = ir.VectorType(ir.HalfType(), 4), ir.VectorType(ir.IntType(1), 4)
    pointers = [ir.HalfType().as_pointer(), vector.as_pointer(), ir.PointerType()]
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [mask, vector, *pointers]), "caller")
    builder = ir.IRBuilder(function.append_basic_block())
    for pointer in function.args[2:]:
        call_intrinsic(builder, "llvm.masked.load", vector, [pointer, *function.args[:2]], [vector, pointer.type])
    builder.ret_void()
    assert list(module.globals) == ["caller", "llvm.masked.load.v4f16.p0"]
    llvm.parse_assembly(str(module)).verify()
