"""`tvm`, `akg` and `mindspore` as programs import and use them."""

import os
import pickle
import subprocess
import sys
import textwrap
from importlib import import_module
from types import ModuleType

import numpy as np
import pytest

import hybrid
from hybrid import compat
from hybrid.compat.names import MODULES, SYNONYMS
from hybrid.ir.interpreter import interpret

X = np.linspace(-1, 2, 12, dtype="float32").reshape(3, 4)


@pytest.fixture
def tvm():
    compat.install()
    yield import_module("tvm")
    compat.uninstall()


def increment(tvm, n=8):
    a = tvm.te.placeholder((n,), name="a")
    b = tvm.te.compute((n,), lambda i: a[i] + 1, name="b")
    return tvm.te.create_schedule(b.op), [a, b]


def test_every_name_resolves_by_import_and_by_attribute(tvm):
    for path in [*MODULES, *SYNONYMS]:
        package, *rest = path.split(".")
        found = import_module(package)
        for name in rest:
            found = getattr(found, name)
        assert import_module(path) is found
        assert all(getattr(found, name) is not None for name in dir(found))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("from tvm import te, tir; x = te.compute, tir.For", (hybrid.te.compute, hybrid.tir.For)),
        ("from tvm.te import *; x = placeholder", hybrid.te.placeholder),
        ("from tvm.te.hybrid import script as x", hybrid.script),
        ("from tvm.hybrid.runtime import HYBRID_GLOBALS as g; x = g['allocate']", hybrid.allocate),
        ("import tvm.te.schedule; x = tvm.te.schedule.Fuse", hybrid.te.Fuse),
        ("from tvm.tir.stmt_functor import substitute as x", hybrid.tir.substitute),
        ("from tvm._ffi.base import TVMError as x", hybrid.HybridError),
        ("import akg.tvm; x = akg.tvm.ir_builder.create", hybrid.ir_builder.create),
        ("from akg.tvm.hybrid import script as x", hybrid.script),
        ("import akg.backend as cce; x = cce.BLOCK_IN", 16),
        ("from akg.utils import kernel_exec as utils; x = utils.mod_launch", hybrid.testing.mod_launch),
        ("from mindspore.nn import Cell as x", hybrid.Cell),
        ("import mindspore.ops.operations as P; x = P.Add", hybrid.ops.Add),
        ("import mindspore.ops.operations._grad_ops as G; x = G.SqrtGrad", hybrid.ops.SqrtGrad),
        ("from mindspore.common import dtype as mstype; x = mstype.float16, mstype.bool_", (np.float16, np.bool_)),
        ("from mindspore import context; x = context.GRAPH_MODE", 0),
    ],
)
def test_import_forms(tvm, statement, expected):
    exec(statement, names := {})
    assert names["x"] == expected


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("import tvm.relay", ModuleNotFoundError),
        ("from tvm import autotvm", ImportError),
        ("import mindspore.dataset.vision", ImportError),
        ("import tvm; tvm.te.gradient", AttributeError),
        ("from tvm.contrib import nvcc; nvcc.compile_cuda", AttributeError),
    ],
)
def test_what_is_unsupported_says_so(tvm, statement, error):
    with pytest.raises(error, match="is not supported by hybrid"):
        exec(statement, {})


def test_installing_twice_and_uninstalling(tvm):
    finders = list(sys.meta_path)
    compat.install()
    assert sys.meta_path == finders and import_module("akg.tvm") is tvm
    compat.uninstall()
    assert len(sys.meta_path) == len(finders) - 1 and not {"tvm", "akg", "akg.tvm"} & set(sys.modules)


def test_a_real_package_is_not_shadowed(monkeypatch):
    monkeypatch.setitem(sys.modules, "mindspore", real := ModuleType("mindspore"))
    finders = list(sys.meta_path)
    with pytest.raises(hybrid.HybridError, match="`mindspore` is already imported"):
        compat.install()
    assert sys.meta_path == finders and sys.modules["mindspore"] is real


def test_tvm_error(tvm):
    assert issubclass(tvm.error.TVMError, RuntimeError) and tvm.TVMError is tvm.error.TVMError
    s, (a, b) = increment(tvm)
    with pytest.raises(tvm.TVMError, match="twice"):
        s[b].reorder(b.op.axis[0], b.op.axis[0])
    with pytest.raises(tvm.TVMError, match="shape"):
        tvm.build(s, [a, b])(np.zeros(8, "float32"), np.zeros(9, "float32"))


def test_a_program_in_the_spellings_of_0_6(tvm):
    def doubled(ins, outs):
        i = tvm.var("i")
        value = tvm.make.Call("float32", "fabsf", [ins[0].vload(i) * 2], tvm.expr.Call.PureExtern, None, 0)
        assert isinstance(value, tvm.expr.Call)
        return tvm.make.For(i, 0, 4, tvm.stmt.For.Serial, 0, outs[0].vstore(i, value))

    a, k = tvm.placeholder((3, 4), tvm.float32), tvm.reduce_axis((0, 3))
    sums = tvm.compute((4,), lambda j: tvm.sum(tvm.expr.Select(a[k, j] < 1, a[k, j], tvm.const(0, a.dtype)), axis=k))
    b = tvm.extern((4,), [sums], doubled)
    s, seen = tvm.create_schedule(b.op), []
    tvm.ir_pass.PostOrderVisit(tvm.lower(s, [a, b], simple_mode=True), seen.append)
    assert any(isinstance(node, tvm.stmt.For) for node in seen)
    with tvm.build_config(auto_unroll_max_step=8):
        module = tvm.build(s, [a, b], tvm.target.create("llvm"), target_host="stackvm")
    module(tvm.nd.array(X, ctx=tvm.context("llvm", 0)), out := tvm.nd.empty((4,)))
    tvm.testing.assert_allclose(out.asnumpy(), abs(np.where(X < 1, X, 0).sum(0) * 2), rtol=1e-6)


def test_passes_of_a_context_are_applied(tvm):
    @tvm.tir.transform.prim_func_pass(opt_level=0)
    def subtract(function, module, context):
        change = lambda node: tvm.tir.Sub(node.a, node.b + context.opt_level)  # noqa: E731
        return function.with_body(tvm.tir.stmt_functor.ir_transform(function.body, None, change, ["tir.Add"]))

    s, args = increment(tvm)
    passes = [(2, tvm.tir.transform.Simplify()), (1, subtract)]
    with tvm.transform.PassContext(opt_level=3, config={"tir.add_lower_pass": passes}):
        tvm.build(s, args)(np.ones(8, "float32"), out := np.empty(8, "float32"))
    assert out.tolist() == [-3] * 8 and "+ 1f32" in str(tvm.lower(s, args))


def test_bounds(tvm):
    s, (_, b) = increment(tvm, 10)
    copy = s.cache_write(b, "local")
    outer, inner = s[b].split(b.op.axis[0], 4)
    s[copy].compute_at(s[b], outer)
    bounds = tvm.te.schedule.InferBound(s.normalize())
    assert (bounds[outer].extent.value, bounds[inner].extent.value) == (3, 4)
    assert tvm.te.schedule.ScheduleOps(s, bounds).loop_var.name == "i.outer"
    with pytest.raises(hybrid.HybridError, match="does not support"):
        bounds[copy.op.axis[0]]


def test_analyzer(tvm):
    analyzer, (i, j, n) = tvm.arith.Analyzer(), map(tvm.te.var, "ijn")
    analyzer.bind(n, 2)
    analyzer.bind(j, tvm.ir.Range(0, 1 << n))
    assert analyzer.simplify((i * 4 + j) // (n + 2)) is i and analyzer.simplify(n << 3).value == 16
    assert analyzer.can_prove(j < 4) and not analyzer.can_prove(j < 3) and not analyzer.can_prove(i >= 0)
    x = tvm.te.var("x", "float32")
    tvm.ir.assert_structural_equal(analyzer.simplify((x + 1) - 1), (x + 1) - 1)
    tvm.testing.assert_prim_expr_equal(2 * (i + 1), i + i + n - n + 2)
    with pytest.raises(ValueError, match="differ"):
        tvm.ir.assert_structural_equal(i + 1, i + 2)


def test_targets_devices_and_dtypes(tvm):
    target = tvm.target.Target({"kind": "llvm", "mcpu": "skylake"}, host="c")
    assert (str(target), target.mcpu, target.host.kind.name) == ("llvm -mcpu=skylake", "skylake", "c")
    with tvm.target.Target(str(target)) as entered:
        assert tvm.target.Target.current() is entered and tvm.device(entered) == tvm.cpu()
    assert tvm.target.current_target() is None
    with tvm.target.Target("opencl"), pytest.raises(hybrid.DeviceError):
        tvm.build(*increment(tvm))
    assert [tvm.runtime.enabled(name) for name in ("llvm", "stackvm", "metal", "abacus")] == [True, True, False, False]
    parts = [(each.type_code, each.bits, each.lanes) for each in map(tvm.DataType, ("float16x4", "uint8", "bool"))]
    assert parts == [(2, 16, 4), (1, 8, 1), (1, 1, 1)]


def test_a_temporary_folder_goes_with_its_object(tvm):
    folder = tvm.contrib.utils.tempdir()
    open(path := folder.relpath("file"), "w").close()
    assert folder.listdir() == ["file"]
    del folder
    assert not os.path.exists(path)


def test_assert_allclose_does_not_broadcast(tvm):
    with pytest.raises(AssertionError, match="shapes differ"):
        tvm.testing.assert_allclose(np.zeros(3), 0)


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(0)


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (lambda t, x: t.subtract(x, t.max(x, 1, keepdims=True)), X - X.max(1, keepdims=True)),
        (lambda t, x: t.divide(t.sum(x, 0), t.exp(t.min(x))), X.sum(0) / np.exp(X.min())),
        (lambda t, x: t.where(t.less(x, 0), t.negative(x), t.clip(x, 0.5, 1)), np.where(X < 0, -X, X.clip(0.5, 1))),
        (lambda t, x: t.transpose(t.reshape(x, (2, 3, 2)), (1, -1, 0)), X.reshape(2, 3, 2).transpose(1, 2, 0)),
        (lambda t, x: t.broadcast_to(t.expand_dims(x, -2), (3, 2, 4)), np.stack([X, X], 1)),
        (lambda t, x: t.matmul(x, t.full((3, 2), "float32", 2), transp_a=True), X.T @ np.full((3, 2), 2)),
        (lambda t, x: t.nn.relu(t.nn.dense(x, x, t.sum(x, -1))), np.maximum(X @ X.T + X.sum(1), 0)),
        (lambda t, x: t.nn.softmax(x, 0), _softmax(X)),
        (lambda t, x: t.squeeze(t.prod(x, 0, keepdims=True)), X.prod(0)),
        (lambda t, x: t.concatenate([x, t.full_like(x, 2), -x], -1), np.hstack([X, 0 * X + 2, -X])),
        (
            lambda t, x: t.cast(t.nn.pad(x, (1, 0), (0, 2), 7), "int8"),
            np.pad(X, ((1, 0), (0, 2)), constant_values=7).astype("int8"),
        ),
    ],
)
def test_topi(tvm, operator, expected):
    y = operator(tvm.topi, x := tvm.te.placeholder(X.shape))
    (result,) = interpret(tvm.lower(y, [x, y]).lowered()["main"].program, [X], {})
    assert tvm.topi.utils.get_const_tuple(y.shape) == expected.shape
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "operator",
    [
        lambda t, x: t.add(x, t.transpose(x)),
        lambda t, x: t.sum(x, 2),
        lambda t, x: t.reshape(x, (5, 2)),
        lambda t, x: t.broadcast_to(x, (1, 4)),
        lambda t, x: t.matmul(x, x),
        lambda t, x: t.squeeze(x, 0),
        lambda t, x: t.concatenate([x, t.transpose(x)]),
    ],
)
def test_topi_refuses_wrong_shapes(tvm, operator):
    with pytest.raises(hybrid.ShapeError):
        operator(tvm.topi, tvm.te.placeholder(X.shape))


def test_a_kernel_that_captures_tvm_pickles(tvm):
    @hybrid.kernel
    def twice(x):
        return tvm.te.compute(x.shape, lambda *at: x(*at) * 2)

    np.testing.assert_array_equal(pickle.loads(pickle.dumps(twice))(X), X * 2)


def test_a_mindspore_tensor_copies(tvm):
    import mindspore

    array = X.copy()
    copied, shared = mindspore.Tensor(array), mindspore.Tensor.from_numpy(array)
    array += 1
    assert (copied.asnumpy() == X).all() and (shared.asnumpy() == X + 1).all()
    result = mindspore.jit(jit_config=None)(lambda x: x + mindspore.Tensor(1, mindspore.float32))(copied)
    assert (
        isinstance(result, mindspore.Tensor)
        and result.dtype is mindspore.float32
        and result.tolist() == shared.tolist()
    )


def command(folder, *arguments, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    line = [sys.executable, "-B", "-m", "hybrid.compat", *arguments]
    return subprocess.run(line, cwd=folder.parent, capture_output=True, text=True, timeout=120)


def test_running_a_file(tmp_path):
    program = """
        import sys, neighbour, tvm.testing

        @tvm.testing.uses_gpu
        def main():
            print(__name__, sys.argv[1:], neighbour.NAME, "pytest" in sys.modules)
            sys.exit(3)

        main()
    """
    done = command(tmp_path, str(tmp_path / "program.py"), "-m", "x", program=program, neighbour="NAME = 'near'")
    assert (done.returncode, done.stdout) == (3, "__main__ ['-m', 'x'] near False\n"), done.stderr
    done = command(tmp_path, "missing.py")
    assert done.returncode == 2 and "cannot open missing.py" in done.stderr


def test_running_pytest(tmp_path):
    tests = """
        import tvm.testing

        size = tvm.testing.parameter(1, 2)

        @tvm.testing.requires_opencl
        def test_skipped():
            assert False

        @tvm.testing.requires_llvm
        def test_calling_a_skipped_test(size):
            assert test_skipped() is None

        @tvm.testing.parametrize_targets("llvm", "vulkan")
        def test_targets(target, dev):
            assert (target, dev) == ("llvm", tvm.cpu())
    """
    done = command(tmp_path, "-m", "pytest", "-q", str(tmp_path), test_marks=tests)
    assert "3 passed, 2 skipped" in done.stdout, done.stdout


def test_no_import_is_redirected_before_install(run_python):
    program = "import importlib.util, hybrid.te; hybrid.build; print(importlib.util.find_spec('akg'))"
    assert run_python(program) == "None"


def test_akg_builds_with_its_own_options(tvm):
    out = np.empty(8, "float32")
    import_module("akg").build(*increment(tvm), "llvm", attrs={}, polyhedral=True)(np.ones(8, "float32"), out)
    assert (out == 2).all()


def test_mindspore_initialisers_and_placeholders(tvm):
    import mindspore as ms
    from mindspore.common.initializer import initializer

    def drawn():
        ms.set_seed(3)
        return initializer("normal", [2, 3], ms.float16)

    assert drawn().dtype == ms.float16 and drawn().tolist() == drawn().tolist()
    assert ms.Parameter(initializer(ms.tensor([1, 2]))).tolist() == [1, 2]
    relu = ms.nn.ReLU()
    relu.set_inputs(ms.Tensor(shape=[None], dtype=ms.float32))
    assert relu(ms.Tensor(shape=[2], dtype=ms.float32, init="ones")).tolist() == [1, 1]
