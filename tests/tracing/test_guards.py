"""Guards: a trace is never replayed when it is stale, and ordinary code is still replayed."""

import dataclasses
import enum
import importlib
import itertools
import os
import random
import sys
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid import Parameter, Tensor, nn, ops, te
from tests.support.graph_kernels import bump, scaled

X = np.float32([1, 2, 3])
FACTOR = 2.0
MODULES = """argparse array collections contextlib contextvars copy datetime functools io logging math operator pathlib
    re time weakref"""
NAMES = {name: importlib.import_module(name) for name in MODULES.split()} | {"ModuleType": ModuleType, "ops": ops}


class Slotted:
    __slots__ = ("factor",)


def test_whatever_python_read_is_watched(monkeypatch):
    number, items, table, array, tensor = 1.0, [1.0], {"k": [1.0]}, np.ones(2), Tensor([1.0])
    settings, slotted = SimpleNamespace(layer0=1.0), Slotted()
    slotted.factor = 1.0

    def helper():
        return FACTOR * items[-1] * table["k"][0] * getattr(settings, f"layer{0}") * slotted.factor

    def function(x):
        return scaled(x, number * helper() * float(array.sum()) * tensor.item())

    def rebind():
        nonlocal number
        number = 3.0

    traced = hybrid.jit(function)
    traced(X)
    with hybrid.profile() as seen:
        for change in [
            rebind,
            lambda: monkeypatch.setitem(globals(), "FACTOR", 5.0),
            lambda: items.append(2.0),
            lambda: table["k"].insert(0, 0.5),
            lambda: setattr(settings, "layer0", 7.0),
            lambda: setattr(slotted, "factor", 0.25),
            lambda: array.fill(4),
            lambda: tensor.asnumpy().fill(-1),
        ]:
            before = traced(X)
            change()
            assert_array_equal(traced(X), function(X))
            assert traced(X)[0] != before[0]
    assert seen.compiles == 0


def test_another_librarys_captured_array_is_watched():
    weight = pytest.importorskip("torch").ones(3)
    traced = hybrid.jit(lambda x: x * (weight * 2))
    for change in (lambda: None, lambda: weight.fill_(5), lambda: setattr(weight, "data", weight + 1)):
        change()
        assert_array_equal(traced(X), X * 2 * weight.numpy())


def test_a_function_that_changes_what_it_reads_is_traced_again():
    model, table, log, array, count = SimpleNamespace(step=0), {"n": 0}, [], np.zeros(1, "float32"), 0
    numbers = itertools.count(1)

    def by_attribute(x):
        model.step += 1
        return x * model.step

    def by_item(x):
        table["n"] += 1
        return x * table["n"]

    def by_cell(x):
        nonlocal count
        count += 1
        return x * count

    def by_contents(x):
        array[0] += 1
        return x * array

    others = (lambda x: log.append(0) or x * len(log), lambda x: x * next(numbers))
    for traced in map(hybrid.jit, (by_attribute, by_item, by_cell, by_contents, *others)):
        with hybrid.profile() as seen:
            assert_array_equal([traced(X) for _ in range(6)], np.outer(range(1, 7), X))
        assert seen.compiles <= 3


@pytest.mark.parametrize("kind", [SimpleNamespace, nn.Cell, Slotted])
def test_an_attribute_that_the_function_adds_is_a_change(kind):
    model = kind()

    @hybrid.jit
    def counted(x):
        model.factor = getattr(model, "factor", 0) + 1
        return x * model.factor

    assert [counted(X)[0] for _ in range(3)] == [1, 2, 3]


def test_counts_that_nothing_reads_leave_one_trace():
    model, table, count = SimpleNamespace(calls=0, log=[]), {"n": 0}, 0
    custom = hybrid.ops.Custom(bump)

    @hybrid.jit
    def counted(x):
        nonlocal count
        count += 1
        model.calls += 1
        table["n"] += 1
        model.log.append(x.shape)
        return custom(x)

    for _ in range(3):
        assert_array_equal(counted(X), X + 1)
    assert (count, model.calls, table["n"], len(model.log)) == (1, 1, 1, 1)


def test_a_trace_that_changes_a_setting_ends_the_others():
    model = SimpleNamespace(scale=1.0)

    @hybrid.jit
    def apply(x, sets):
        if sets:
            model.scale = 5.0
        return x * model.scale

    assert [apply(X, sets)[0] for sets in (False, True, False)] == [1, 5, 5]


def test_random_numbers_are_drawn_again():
    rng = np.random.default_rng(0)
    for draw in (lambda: rng.random(), lambda: np.random.rand()):
        traced = hybrid.jit(lambda x, draw=draw: scaled(x, draw()))
        assert traced(X)[0] != traced(X)[0]


class Settings:
    shared = 2.0

    def __init__(self):
        self.scale, self.unread = 2.0, 0

    @property
    def twice(self):
        return 2 * self.scale

    def __mul__(self, other):
        return self.scale * other

    def __str__(self):
        return "x" * int(self.scale)


class Forwarding:
    def __init__(self, **values):
        self._values = values

    def __getattr__(self, name):
        return self._values[name]


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


@dataclasses.dataclass
class Config:
    scale: float = 2.0


class Mode(enum.Enum):
    SLOW, FAST = 2, 3


class Scale(nn.Cell):
    def __init__(self):
        self.scale, self.weight = 2.0, Parameter(np.ones(3, "float32"))

    def construct(self, x):
        return x * self.weight * (self.scale + self.training)


def counting(function):
    """The function under `jit`, and a list that gains an item each time that it is traced."""
    traces = []

    def counted(x):
        traces.append(None)
        return function(x)

    return hybrid.jit(counted), traces


def defined(expression, **names):
    """A function of `x`, whose globals are ours and `names`."""
    return eval(f"lambda x: {expression}", globals() | NAMES | names)


# The value of `s`, an expression that reads it, and a statement that changes what the expression gives.
CHANGES = [
    ("Settings()", "x * s.scale", "s.scale = 3.0"),
    ("Settings()", "x * s.twice", "s.scale = 3.0"),
    ("Settings()", "x * (s * 1.0)", "s.scale = 3.0"),
    ("Settings()", "x * len(f'{s}')", "s.scale = 3.0"),
    ("Settings()", "x * s.shared", "s.shared = 3.0"),
    ("Settings()", "x * getattr(s, 'absent', 2.0)", "s.absent = 3.0"),
    ("Settings()", "x * getattr(s, 'sc' + 'ALE'.lower())", "s.scale = 3.0"),
    ("Settings()", "x * len(vars(s))", "s.more = 0"),
    ("Settings()", "x * float('{0.scale}'.format(s))", "s.scale = 3.0"),
    ("Settings()", "x * float('{c.scale}'.format(c=s))", "s.scale = 3.0"),
    ("Settings(), '{0.scale}'", "x * float(s[1].format(s[0]))", "s[0].scale = 3.0"),
    ("Settings()", "x * operator.attrgetter('scale')(s)", "s.scale = 3.0"),
    ("Settings()", "x * copy.copy(s).scale", "s.scale = 3.0"),
    ("Settings()", "x * s.scale", "s.__dict__ = {'scale': 3.0}"),
    ("Settings().__mul__", "x * s(1.0)", "s.__self__.scale = 3.0"),
    ("type('Child', (Settings,), {})()", "x * s.shared", "type(s).shared = 3.0"),
    ("type('Child', (Settings,), {})()", "x * (s * 1.0)", "type(s).__mul__ = lambda *_: 3.0"),
    ("type('Child', (Settings,), {})", "x * s().scale", "s.__init__ = lambda self: setattr(self, 'scale', 3.0)"),
    ("Forwarding(scale=2.0)", "x * s.scale", "s._values['scale'] = 3.0"),
    ("AttributeDict(scale=2.0)", "x * s.scale", "s.scale = 3.0"),
    ("Config()", "x * dataclasses.asdict(s)['scale']", "s.scale = 3.0"),
    ("Config()", "x * (2 + (s == Config()))", "s.scale = 3.0"),
    ("Config()", "x * len(repr(s))", "s.scale = 30.0"),
    ("SimpleNamespace(a=1)", "x * len(str(s))", "s.a = 10"),
    ("SimpleNamespace(a=1)", "x * (2 + (s == SimpleNamespace(a=1)))", "s.a = 10"),
    ("argparse.Namespace(scale=2.0)", "x * s.scale", "s.scale = 3.0"),
    ("argparse.Namespace()", "x * (2 + ('a' in s))", "s.a = 0"),
    ("[Mode.SLOW]", "x * s[0].value", "s[0] = Mode.FAST"),
    ("{'a': {'b': [2.0]}}", "x * s['a']['b'][0]", "s['a']['b'][0] = 3.0"),
    ("{}", "x * s.get('a', 2.0)", "s['a'] = 3.0"),
    ("{'a': 2.0}.get", "x * s('a')", "s.__self__['a'] = 3.0"),
    ("{1, 2}", "x * len(s)", "s.add(3)"),
    ("([2.0],)", "x * s[0][0]", "s[0][0] = 3.0"),
    ("collections.deque([2.0])", "x * s[0]", "s.appendleft(3.0)"),
    ("collections.OrderedDict(a=2.0, b=3.0)", "x * [*s.values()][0]", "s.move_to_end('a')"),
    ("collections.defaultdict(float, a=2.0)", "x * s['a']", "s['a'] = 3.0"),
    ("collections.Counter('aa')", "x * s['a']", "s.update('a')"),
    ("collections.ChainMap({}, {'a': 2.0})", "x * s['a']", "s.maps[1]['a'] = 3.0"),
    ("collections.UserDict(a=2.0)", "x * s['a']", "s['a'] = 3.0"),
    ("collections.namedtuple('Pair', 'a b')([2.0], 0)", "x * s.a[0]", "s.a[0] = 3.0"),
    ("functools.partial(lambda a: a, a=2.0)", "x * s()", "s.keywords['a'] = 3.0"),
    ("lambda a=2.0: a", "x * s()", "s.__defaults__ = (3.0,)"),
    ("lambda: 2.0", "x * s()", "s.__code__ = (lambda: 3.0).__code__"),
    ("ModuleType('settings')", "x * getattr(s, 'SCALE', 2.0)", "s.SCALE = 3.0"),
    ("np.full(2, 2.0)[1:]", "x * float(s[0])", "s.base[1] = 3"),
    ("SimpleNamespace(name='relu')", "getattr(ops, s.name)(x)", "s.name = 'square'"),
    ("Tensor([2.0])", "x * s.item()", "s.asnumpy()[0] = 3"),
    ("Parameter([2.0])", "x * len(s)", "s.set_data([2.0, 2.0], slice_shape=True)"),
    ("Parameter([2.0])", "x * (2 + s.requires_grad)", "s.requires_grad = False"),
    ("Scale()", "s(x)", "s.scale = 3.0"),
    ("Scale()", "s(x)", "s.set_train()"),
    ("Scale()", "s(x)", "s.weight = Parameter(X)"),
    ("Scale()", "s(x)", "s.construct = lambda x: x * 3"),
    ("Scale()", "x * len(s.trainable_params())", "s.bias = Parameter(X)"),
    ("Scale()", "x * (1 + len(s.trainable_params()))", "s.weight.requires_grad = False"),
    ("nn.SequentialCell(Scale())", "s(x)", "s.append(Scale())"),
    ("nn.SequentialCell(Scale())", "s(x)", "s[0].scale = 3.0"),
    ("hybrid.jit(Scale())", "s(x)", "s.__wrapped__.scale = 3.0"),
    ("hybrid.UserDefined(scaled).add_prim_attr('gain', 2.0)", "x * s.gain", "s.attrs['gain'] = 3.0"),
    ("logging.Logger('own', 2)", "x * (2 + s.isEnabledFor(1) + s.getEffectiveLevel())", "s.setLevel(3)"),
]


@pytest.mark.parametrize(("state", "expression", "change"), CHANGES)
def test_a_change_costs_one_trace(state, expression, change):
    s = eval(state, globals() | NAMES)
    function = defined(expression, s=s)
    traced, traces = counting(function)
    function(Tensor(X))  # which may fill a cache
    before = [traced(Tensor(X)).tolist() for _ in range(2)]
    assert (before, len(traces)) == ([function(Tensor(X)).tolist()] * 2, 1)
    exec(change, globals() | NAMES | {"s": s})
    after = [traced(Tensor(X)).tolist() for _ in range(2)]
    assert (after, len(traces)) == ([function(Tensor(X)).tolist()] * 2, 2)
    assert after != before


@pytest.mark.parametrize(
    ("state", "expression"),
    [
        ("None", "np.random.default_rng().random()"),
        ("None", "random.Random().random()"),
        ("None", "__import__('random').random()"),
        ("np.random", "s.rand()"),
        ("np", "s.random.rand()"),
        ("'random'", "getattr(np, s).rand()"),
        ("[np]", "s[0].random.rand()"),
        ("random.random", "s()"),
        ("None", "nn.Dense(1, 1)"),
        ("None", "time.time()"),
        ("None", "datetime.datetime.now()"),
        ("None", "os.environ.get('SCALE')"),
        ("None", "os.getenv('SCALE')"),
        ("None", "open(__file__).close()"),
        ("pathlib.Path(__file__)", "s.read_text()"),
        ("None", "np.loadtxt(['1 2'])"),
        ("io.StringIO('1')", "s.read()"),
        ("threading.local()", "getattr(s, 'scale', 1)"),
        ("contextvars.ContextVar('scale', default=1)", "s.get()"),
        ("array.array('d', [1])", "s[0]"),
        ("bytearray(1)", "s[0]"),
        ("weakref.ref(Settings)", "s().shared"),
        ("iter(range(9))", "next(s)"),
        ("(n for n in range(9))", "next(s)"),
        ("np.array([[1]], object)", "s[0]"),
        ("None", "eval('FACTOR')"),
        ("None", "globals()['FACTOR']"),
        ("None", "sys.modules[__name__].FACTOR"),
    ],
)
def test_what_cannot_be_guarded_is_never_replayed(state, expression):
    traced, traces = counting(defined(f"[{expression}, x * 2][1]", s=eval(state, globals() | NAMES)))
    assert [traced(X).tolist() for _ in range(3)] == [[2, 4, 6]] * 3
    assert len(traces) == 3


@pytest.mark.parametrize(
    ("state", "expression"),
    [
        ("None", "print(x.shape, file=sys.stderr)"),
        ("logging.getLogger('model')", "s.debug('%s', x.shape), logging.getLogger('other').info('traced')"),
        ("None", "math.sqrt(2), np.sqrt(2), np.float32(2), np.prod(x.shape), np.linalg.norm([1]), np.finfo('f4').eps"),
        (
            "None",
            "functools.reduce(operator.mul, x.shape), [*itertools.product('ab')], re.split('a', 'b')",
        ),
        ("None", "isinstance(x, (Tensor, np.ndarray, collections.abc.Sequence)), hybrid.context.get_context('mode')"),
        ("None", "ops.Add()(x, x), nn.ReLU()(x), Tensor(np.ones(3)), ops.grad(lambda y: (y * y).sum())(x)"),
        ("SimpleNamespace(scale=2, seed=random.Random(), out=pathlib.Path())", "s.scale"),
        ("{'scale': 2, 'out': pathlib.Path(), 'rng': np.random.default_rng()}", "s['scale']"),
        ("{'scale': 2, 'out': pathlib.Path(), 'start': datetime.datetime.now()}", "dict(**s)"),
        ("pathlib.Path('runs')", "print(s / 'log'), os.path.join('runs', 'log')"),
        ("logging.LoggerAdapter(logging.getLogger('model'))", "s.info('traced')"),
        ("functools.cache(lambda n: n + 1)", "s(1)"),
        ("functools.singledispatch(lambda n: n)", "s(1)"),
        ("contextlib.contextmanager(lambda: (yield))", "s().__enter__()"),
        ("nn.SequentialCell(nn.Dense(3, 3), nn.ReLU())", "s(x[None]), s.trainable_params()"),
        ("hybrid.UserDefined(scaled)", "s(x, 2.0)"),
    ],
)
def test_ordinary_code_is_replayed(state, expression):
    traced, traces = counting(defined(f"[{expression}, x * 2][-1]", s=eval(state, globals() | NAMES)))
    traced(X), traced(X)  # the first may fill a cache, or import something
    traces.clear()
    assert [traced(X).tolist() for _ in range(3)] == [[2, 4, 6]] * 3
    assert not traces


def test_a_branch_that_is_not_taken_does_no_harm():
    class Noisy(nn.Cell):
        def construct(self, x):
            if self.training:
                return x * random.random()
            return x * 2

    traced, traces = counting(model := Noisy())
    assert [traced(X)[0] for _ in range(3)] == [2] * 3 and len(traces) == 1
    model.set_train()
    assert traced(X)[0] != traced(X)[0]


def test_an_attribute_that_is_not_read_may_change():
    traced, traces = counting(defined("s(x)", s=(model := Scale())))
    for step in range(3):
        model.epoch = step
        model.weight.set_data(step)
        assert_array_equal(traced(X), X * 2 * step)
    assert len(traces) == 1


def test_a_traced_kernel_follows_what_cannot_be_guarded(monkeypatch):
    @hybrid.kernel
    def shifted(x):
        return te.compute(x.shape, lambda i: x[i] + float(os.environ["SHIFT"]))

    for call in (shifted, hybrid.jit(lambda x: shifted(x))):
        for shift in (1, 2, 1):
            monkeypatch.setenv("SHIFT", str(shift))
            assert_array_equal(call(X), X + shift)
    assert_array_equal(hybrid.grad(lambda x: (shifted(x) * x).sum())(X), 2 * X + 1)


def test_a_traced_kernel_that_fills_a_cache_settles():
    sizes, runs = {}, []

    @hybrid.kernel
    def times_size(x):
        runs.append(None)
        return te.compute(x.shape, lambda i: x[i] * sizes.setdefault("x", 3))

    assert_array_equal(hybrid.grad(lambda x: times_size(x).sum())(X), [3, 3, 3])
    times_size(X), times_size(X), runs.clear()
    assert_array_equal(times_size(X), X * 3)
    assert not runs


@pytest.mark.parametrize("holder", [SimpleNamespace, threading.local])
def test_a_traced_kernel_follows_the_kernels_that_it_calls(holder):
    class Gain:
        def __call__(self, value):
            return value * state.scale

    state, gain = holder(), Gain()

    @hybrid.kernel
    def inner(x):
        y = output_tensor(x.shape, x.dtype)
        for i in range(x.shape[0]):
            y[i] = gain(x[i])
        return y

    @hybrid.kernel
    def outer(x):
        y = inner(x)
        return te.compute(x.shape, lambda i: y[i] + 1)

    for state.scale in (2.0, 3.0):
        assert_array_equal(outer(X), X * state.scale + 1)


@pytest.mark.parametrize("hooks", [[sys.settrace], [sys.settrace, sys.setprofile]])
def test_a_debugger_keeps_its_hook(hooks):
    traced, traces = counting(defined("s(x)", s=(model := Scale())))
    before = sys.gettrace(), sys.getprofile()
    for install in hooks:
        install(hook := lambda *_: None)
    try:
        found = [traced(X)[0] for model.scale in (2.0, 2.0, 3.0)]
        assert hook in (sys.gettrace(), sys.getprofile())
    finally:
        sys.settrace(before[0]), sys.setprofile(before[1])
    assert (found, len(traces)) == ([2, 2, 3], 2)
