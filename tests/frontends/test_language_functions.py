"""Where kernels and their helpers can be defined, what they capture, and running them as plain Python."""

import collections
import functools
import importlib.util
import io
import linecache
import pdb
import traceback
import types

import numpy as np
import pytest

import hybrid
from tests.support.agreement import agreed, translation_of

X = np.array([1.0, 2.0, 3.0], "float32")


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        print("calling", function.__name__)
        result = function(*args, **kwargs)
        print("got", result)
        return result

    return wrapper


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def affine(v, slope=2, *, offset=1):
    return abs(v) * slope + offset


class Scaler:
    def __init__(self, factor):
        self.__factor = factor

    def __call__(self, v):
        return self.scale(v) + self.half(2)

    def scale(self, v):
        return power(v, 1) * self.__factor

    @staticmethod
    def half(v):
        return v / 2


plus_one, plus_two = (lambda v: v + 1), (lambda v: v + 2)


@pytest.mark.parametrize(
    ("helper", "wanted"),
    [
        (affine, 7),
        (plus_one, 4),
        (plus_two, 5),
        (functools.partial(affine, slope=10), 31),
        (functools.partial(affine, 5, offset=0), 15),
        (Scaler(3).scale, 9),
        (Scaler(3), 10),
        (Scaler.half, 1.5),
        (logged(affine), 7),
        (doubled(affine), 14),
        (functools.cache(affine), 7),
        (hybrid.kernel(affine), 7),
    ],
)
def test_kinds_of_helper(helper, wanted):
    assert agreed(lambda x: helper(x[2]), X) == wanted


def test_kernels_call_kernels():
    @hybrid.kernel
    def squares(x):
        y = output_tensor(x.shape, x.dtype)
        for i in range(len(x)):
            y[i] += x[i] ** 2
        return y, len(y)

    def norms(m):
        y = output_tensor(len(m), m.dtype)
        for i in range(len(m)):
            row, count = squares(m[i])
            y[i] = sum(row) / count
        return y

    assert agreed(norms, np.float32([[1, 3], [2, 4]]), compiled=True).tolist() == [5, 10]


def test_methods():
    class Layer:
        gain = 2

        @hybrid.kernel
        def first(self, x):
            return x[0] * self.gain

        @hybrid.kernel
        def both(self, x):
            assert len(x) > 0
            return self.first(x) + self.plain(x)

        def plain(self, x):
            return exp(x[0] - 1) * self.gain

    layer = Layer()
    assert agreed(layer.both, X, compiled=True) == 4
    translation = translation_of(layer.both, X)
    assert translation.is_current()
    layer.gain = 3
    assert not translation.is_current()
    assert agreed(layer.both, X, compiled=True) == 6


def test_kernel_under_a_decorator():
    assert agreed(logged(lambda x: x[1]), X) == 2
    with pytest.raises(hybrid.CompileError):
        hybrid.kernel(doubled(lambda x: x[1]))(X)


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("expression", "change", "before", "after"),
    [
        ("C", "C = 3", 2, 3),
        ("C", "C = 2.0", 2, 2.0),
        ("1 / ZERO", "ZERO = -0.0", np.inf, -np.inf),
        ("TABLE[1][0]", "TABLE[1][0] = 9", 5, 9),
        ("len(TABLE[1])", "TABLE[1].append(0)", 1, 2),
        ("CONFIG['rate']", "CONFIG['rate'] = 7", 6, 7),
        ("1 if CONFIG else 0", "CONFIG.clear()", 1, 0),
        ("OPTIONS.size", "OPTIONS.size = 1", 8, 1),
        ("POINT.y", "POINT = POINT._replace(y=0)", 2, 0),
        ("sum(STEPS)", "STEPS = range(4)", 3, 6),
        ("helper()", "def helper(): return 0", 3, 0),
        ("helper()", "helper.__code__ = other.__code__", 3, -1),
        ("helper()", "helper.__defaults__ = (5,)", 3, 7),
        ("helper()", "helper.__kwdefaults__['b'] = 5", 3, 6),
        ("abs(-2)", "def abs(v): return v", 2, -2),
    ],
)
def test_captured_value_changes(expression, change, before, after):
    namespace = {"OPTIONS": types.SimpleNamespace(size=8), "POINT": Point(1, 2)}
    run_cell("C, ZERO, TABLE, CONFIG, STEPS = 2, 0.0, (4, [5]), {'rate': 6}, range(3)", namespace)
    run_cell("def helper(a=1, *, b=2): return a + b\ndef other(a=1, *, b=2): return a - b", namespace)
    run_cell(f"def f(): return {expression}", namespace)
    kernel = hybrid.kernel(namespace["f"])
    translation = translation_of(kernel)
    assert agreed(kernel) == before
    run_cell("CONFIG['unused'] = UNUSED = 1", namespace)
    assert translation.is_current()
    run_cell(change, namespace)
    assert not translation.is_current()
    assert agreed(kernel) == after


def test_changed_closure_recompiles():
    factor = 2
    kernel = hybrid.kernel(lambda x: x[2] * factor)
    assert kernel(X) == 6
    factor = 3
    assert kernel(X) == 9


def run_cell(text, namespace):
    """As IPython does: the text is in linecache, under a name that is no file."""
    name = f"<ipython-input-{len(linecache.cache)}-{hash(text)}>"
    linecache.cache[name] = len(text), None, [f"{line}\n" for line in text.splitlines()], name
    exec(compile(text, name, "exec"), namespace)


def test_function_without_source():
    namespace = {}
    exec("def f(x): return x[0]", namespace)
    with pytest.raises(hybrid.CompileError, match="as a string"):
        hybrid.kernel(namespace["f"])


MODULE = "import math\ndef helper(a, b):\n    assert a\n    return a - (b - math.sqrt(4))\n"


@pytest.fixture
def module(tmp_path):
    (tmp_path / "edited.py").write_text(MODULE)
    spec = importlib.util.spec_from_file_location("edited", tmp_path / "edited.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("4", "9"),
        ("4", "4.0"),
        ("a - (b -", "(a - b -"),
        ("a, b", "b, a"),
        ("sqrt", "exp"),
        ("rt a", "rt b"),
        (":", ""),
    ],
)
def test_edited_file_is_refused(module, tmp_path, old, new):
    (tmp_path / "edited.py").write_text(MODULE.replace(old, new))
    with pytest.raises(hybrid.CompileError, match="has changed"):
        hybrid.kernel(lambda x: module.helper(x[0], x[1]))(X)
    with pytest.raises(hybrid.CompileError, match="has changed"):
        hybrid.kernel(module.helper)


def test_function_that_only_moved_is_found(module, tmp_path):
    (tmp_path / "edited.py").write_text("\ndef helper(a, b):\n    return 0\n\n\n" + MODULE)
    assert agreed(lambda x: module.helper(x[0], x[1]), X) == 1


def test_interpret_leaves_globals_alone_and_prints(capsys):
    @hybrid.kernel
    def talk(x):
        y = output_tensor(x.shape, x.dtype)
        print(f"{x[1]:.1f}", round(float(x[0]) / 3, 2), max("a", "b"), "%s" % x.shape)  # noqa: UP031
        return y

    before = dict(globals())
    talk.interpret(X)
    assert capsys.readouterr().out == "2.0 0.33 b 3\n"
    assert globals() == before


def test_interpret_has_real_tracebacks_and_debugging():
    screen = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO("p total * 100\nc\n"), stdout=screen, nosigint=True, readrc=False)

    @hybrid.kernel
    def faulty(x):
        total = int(x[2])
        debugger.set_trace()
        return x[total]

    with pytest.raises(IndexError) as caught:
        faulty.interpret(X)
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.filename, last.name, last.line) == (__file__, "faulty", "return x[total]")
    assert "300" in screen.getvalue()
