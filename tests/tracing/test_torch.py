"""Kernels as operators of PyTorch, against the same functions written with torch."""

import copy
import pickle

import numpy as np
import pytest

import hybrid
from tests.support import dynamic_kernels as dynamic
from tests.support import framework_kernels as kernels

torch = pytest.importorskip("torch")
assert_close, func = torch.testing.assert_close, torch.func

# torch's own modules use what it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch")


def normal(*shape, seed=0, grad=False):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).requires_grad_(grad)


def wave(x, scale=2.0, shift=0):
    return torch.sin(x * scale) * x + shift


def agree(use, kernel, reference, **tolerances):
    assert_close(use(hybrid.to_torch(kernel)), use(reference), **tolerances)


def loss(function):
    return lambda *args: (function(*args) ** 2).sum()


def with_gradients(function, *tensors):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*tensors)
    return result, torch.autograd.grad((result**2).sum(), tensors)


@pytest.fixture
def compiled():
    """Compiles whole graphs, and counts them."""
    from torch._dynamo.testing import CompileCounterWithBackend

    def compile(function, **options):
        return torch.compile(function, backend=compile.counter, fullgraph=True, **options)

    compile.counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    return compile


@pytest.mark.parametrize(
    "kernel, args",
    [
        (kernels.softmax, (normal(4, 3).T.requires_grad_(),)),
        (kernels.summary, (normal(5, grad=True),)),
        (kernels.wave, (normal(5, grad=True), 0.5, 3)),
        (kernels.wave, (normal(0),)),
        (kernels.scale_in_place, (normal(5), normal(5, seed=1))),
    ],
    ids=["strided", "several results", "numbers", "empty", "in place"],
)
def test_opcheck(kernel, args):
    assert set(torch.library.opcheck(hybrid.to_torch(kernel), args).values()) == {"SUCCESS"}


def test_the_operators_in_a_graph_pass_opcheck():
    from torch.fx.experimental.proxy_tensor import make_fx

    for kernel, grad in [(kernels.product_by_compute, True), (kernels.scale_in_place, False)]:
        graph = make_fx(lambda x, y: kernel(x, y))(normal(5), normal(5)).graph
        (node,) = [node for node in graph.nodes if str(node.target).startswith("hybrid.")]
        args = torch.fx.node.map_arg(node.args, lambda _: normal(5, grad=grad))
        args = tuple(list(each) if isinstance(each, list) else each for each in args)
        assert set(torch.library.opcheck(node.target, args).values()) == {"SUCCESS"}


USES = {
    "backward": lambda f: with_gradients(f, normal(5)),
    "numbers": lambda f: with_gradients(lambda x: f(x, shift=3, scale=0.25), normal(5)),
    "a tensor for a number": lambda f: with_gradients(f, normal(5), normal()),
    "strided": lambda f: with_gradients(f, normal(10)[::2]),
    "vmap": lambda f: with_gradients(torch.vmap(f, 1, 1), normal(5, 3)),
    "vmap of vmap": lambda f: torch.vmap(torch.vmap(f))(normal(2, 3, 5)),
    "vmap of grad": lambda f: torch.vmap(func.grad(loss(f)))(normal(3, 5)),
    "jacrev": lambda f: func.jacrev(f)(normal(5)),
    "hessian": lambda f: func.hessian(loss(f))(normal(5)),
    "meta": lambda f: f(normal(5).to("meta")).shape,
}


@pytest.mark.parametrize("use", USES)
def test_uses(use):
    agree(USES[use], kernels.wave, wave)
    assert_close(USES[use](kernels.wave), USES[use](wave))


def test_forward_mode_and_double_backward():
    op, x = hybrid.to_torch(kernels.softmax), normal(2, 3, grad=True)
    assert torch.autograd.gradcheck(op, (x,), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(op, (x,))


def test_only_the_needed_gradients_are_computed():
    a, b = normal(3, 5), normal(5, 2, grad=True)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda a, b: torch.autograd.grad(kernels.matmul(a, b).sum(), b))
    calls = [node for node in graph(a, b).graph.nodes if node.target is torch.ops.hybrid.call.default]
    assert [node.args[-1] for node in calls] == [[3, 2], [5, 2]]


def test_integer_tensors_and_several_results():
    index = torch.tensor([4, 0, 4, -1])
    agree(lambda f: with_gradients(lambda x: f(x, index), normal(5)), kernels.gather, lambda x, index: x[index])
    agree(lambda f: with_gradients(lambda x: f(x)[1] * f(x)[2], normal(5)), kernels.summary, _summary)
    with pytest.raises(IndexError, match=r"index 7 .* `x`"):
        hybrid.to_torch(kernels.gather)(normal(5), torch.tensor([7]))


def _summary(x):
    return x * x, (x * x).sum(), (x > 0).sum()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_floats(dtype):
    agree(lambda f: with_gradients(f, normal(10).to(dtype)[::2]), kernels.wave, wave, atol=0.05, rtol=0.05)


def test_writes_in_place():
    op, whole, x = hybrid.to_torch(kernels.scale_in_place), normal(10), normal(5, seed=1)
    y = whole[::2]
    assert op(y, x) is y
    assert_close(whole[::2], normal(10)[::2] * x)

    def use(f):
        return with_gradients(lambda y, x: (f((z := y * 2)[::2], x), z)[1], normal(10), x)

    agree(use, kernels.scale_in_place, torch.Tensor.mul_)

    def rows(x, scale=kernels.scale_in_place):
        z = x * 2
        scale(z[1], z[0])
        return z

    for function in (rows, hybrid.to_torch(hybrid.jit(rows))):
        assert torch.autograd.gradcheck(function, normal(2, 5).double().requires_grad_())
        assert_close(function(normal(2, 5, grad=True)), rows(normal(2, 5), torch.Tensor.mul_))
    for shared in (normal(6), normal(6, grad=True) * 1):
        with pytest.raises(hybrid.CompileError, match="shares memory"):
            op(shared[1:], shared[:-1])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.mul_(2),
        lambda x: kernels.scale_in_place(x, normal(5)),
        lambda x: kernels.wave(normal(5), out=x),
        lambda x: hybrid.to_torch(kernels.scale_in_place)(x, normal(5)),
    ],
    ids=["torch", "kernel", "out", "operator"],
)
def test_a_changed_input_is_caught(change):
    x = normal(5)
    result = kernels.product_by_compute(x, normal(5, grad=True)).sum()
    change(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_a_result_that_the_gradient_does_not_need_may_be_changed():
    agree(lambda f: with_gradients(lambda a, b: f(a, b).relu_(), normal(3, 5), normal(5, 2)), kernels.matmul, torch.mm)


@pytest.mark.parametrize("kernel", [kernels.product_by_compute, kernels.product_by_builder], ids=["compute", "builder"])
def test_traced_kinds(kernel, compiled):
    op = hybrid.to_torch(kernel)
    function = compiled(lambda x, y: op(x, y, gain=3.0), dynamic=True)
    for size in (5, 8):
        x, y = normal(size), normal(size, seed=1)
        assert_close(with_gradients(function, x, y), with_gradients(lambda x, y: x * y * 3, x, y))
    assert compiled.counter.frame_count == 1


def test_sizes_stay_symbolic(compiled):
    function = compiled(lambda x: kernels.pair_sums(x * 2).mean(), dynamic=True)
    for size in (6, 9, 40):
        reference = with_gradients(lambda x: 4 * x[: size // 2 * 2].mean(), normal(size))
        assert_close(with_gradients(function, normal(size)), reference)
    assert compiled.counter.frame_count == 1


def test_what_is_compiled_in_is_guarded(compiled):
    @hybrid.kernel
    def widened(x):
        y = output_tensor((x.shape[0], 2 if x.shape[1] > 3 else 1), x.dtype)
        for j in const_range(x.shape[1]):
            y[0, 0] += x[0, j]
        return y

    function = compiled(lambda x, count: (widened(x).mean(), kernels.head(x[0], count).mean()), dynamic=True)
    for shape, count in [((7, 3), 2), ((9, 3), 2), ((7, 5), 2), ((7, 5), 4)]:
        x = normal(*shape)
        assert_close(function(x, count), (widened(x).mean(), x[0, :count].mean()))
    assert compiled.counter.frame_count == 3


def test_changing_numbers_and_writes_in_a_compiled_function(compiled):
    function = compiled(lambda y, x, scale, shift: kernels.scale_in_place(y, kernels.wave(x, scale, shift)) + 1)
    for number in range(2, 5):
        y, x = normal(5), normal(5, seed=1)
        wanted = y * wave(x, number / 4, number)
        assert_close((function(y, x, number / 4, number), y), (wanted + 1, wanted))


def test_inductor(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    softmax, matmul = map(hybrid.to_torch, (kernels.softmax, kernels.matmul))
    function = torch.compile(lambda a, b: softmax(matmul(a, b.T)), fullgraph=True, dynamic=True)
    for rows in (3, 7):
        a, b = normal(rows, 5), normal(2, 5)
        assert_close(with_gradients(function, a, b), with_gradients(lambda a, b: (a @ b.T).softmax(1), a, b))


def test_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return kernels.wave(x)

    exported = torch.export.export(Model(), (normal(5),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert_close(with_gradients(exported.module(), normal(8)), with_gradients(wave, normal(8)))


def test_kernels_of_one_name_and_changed_captures(compiled):
    (first, change), (second, _) = kernels.times(2), kernels.times(3)
    x, function = normal(4, grad=True), compiled(lambda op, x: op(x).mean(0))
    first, second = hybrid.to_torch(first), hybrid.to_torch(second)
    assert_close([function(first, x), function(second, x)], [2 * x, 3 * x])
    earlier = first(x)
    change(2.5)
    assert_close([function(first, x), first(x)[0]], [2.5 * x] * 2)
    with pytest.raises(hybrid.CompileError, match="has changed"):
        earlier.sum().backward()
    change(4)
    with pytest.raises(hybrid.ShapeError, match=r"compiler\.reset"):
        function(first, x)
    torch.compiler.reset()
    assert_close(function(first, x), 4 * x)


def test_bprop(compiled):
    op, x = hybrid.to_torch(kernels.straight_through), normal(5)
    for function in (op, compiled(op), kernels.straight_through, compiled(lambda x: kernels.straight_through(x))):
        assert_close(with_gradients(function, x), (wave(x), (6 * wave(x) * x,)))
    assert_close(torch.vmap(func.grad(lambda x: op(x).sum()))(normal(2, 5)), 3 * normal(2, 5))


def test_jit_function(compiled):
    def reference(x, w):
        return (torch.tanh(x @ w) * 2 + (x @ w).detach()).sum(1)

    assert_close(*(with_gradients(f, normal(3, 5), normal(5, 2)) for f in (kernels.layer, reference)))
    agree(lambda f: with_gradients(compiled(f), normal(3, 5), normal(5, 2)), kernels.layer, reference)


def test_a_cell_takes_its_parameters_as_constants(compiled):
    cell = hybrid.nn.Dense(5, 2)
    weight, bias = (torch.from_numpy(each.asnumpy()) for each in (cell.weight, cell.bias))
    x = normal(3, 5).float()
    assert_close(with_gradients(cell, x), with_gradients(lambda x: x @ weight.T + bias, x))
    with pytest.raises(RuntimeError, match="present value of a Parameter"):
        compiled(lambda x: cell(x))(x)


def test_a_kernel_as_a_method_of_a_module(compiled):
    class Scale(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        @hybrid.kernel
        def scaled(self, x):
            y = output_tensor(x.shape, x.dtype)
            for i in range(x.shape[0]):
                y[i] = x[i] * self.factor
            return y

        def forward(self, x):
            return self.scaled(x)

    for factor in (2.0, 3.0):
        assert_close(compiled(Scale(factor))(normal(5)), factor * normal(5))


def test_an_operator_is_copied_and_pickled():
    op = hybrid.to_torch(kernels.wave)
    for other in (copy.deepcopy(op), pickle.loads(pickle.dumps(op)), op.overload):
        assert_close(other(normal(5), shift=3), wave(normal(5), shift=3))


def test_out_is_recorded():
    x, out = normal(5, grad=True), normal(5)
    assert kernels.wave(x, out=out) is out
    found, expected = (torch.autograd.grad(y.sum(), x)[0] for y in (out, kernels.wave(x)))
    assert torch.equal(found, expected) and torch.equal(out, kernels.wave(x))


def test_refusals():
    op = hybrid.to_torch(kernels.wave)
    with pytest.raises(hybrid.ShapeError, match="float8"):
        op(normal(5).to(torch.float8_e5m2))
    with pytest.raises(hybrid.CompileError, match="cannot record"):
        torch.jit.trace(lambda x: kernels.wave(x), normal(5))
    weight = normal(5, grad=True)
    with pytest.raises(hybrid.CompileError, match="hide from torch"):
        hybrid.jit(lambda x: x * weight)(normal(5))


def test_forked_data_loader_workers(run_python):
    program = """
        import hybrid, torch
        from tests.support.framework_kernels import matmul

        op, square = hybrid.to_torch(matmul), torch.ones(200, 200)
        op(square, square)  # the parent's pool is running when it forks

        class Products(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, number):
                return op(square * number, square), op(square[:3] * number, square)

        loader = torch.utils.data.DataLoader(Products(), None, num_workers=2, multiprocessing_context="fork")
        print([(int(old.mean()), int(new.mean())) for old, new in loader])
    """
    assert run_python(program, HYBRID_NUM_THREADS="2") == str([(200 * n, 200 * n) for n in range(4)])


def test_a_call_that_nothing_records_gives_what_a_recorded_one_does():
    @hybrid.to_torch
    def parts(x, scale):
        return x * scale, x.sum(), len(x), x[:0].copy()

    x = normal(3, 2)
    assert_close(parts(x, scale=2.0), tuple(each.detach() for each in parts(normal(3, 2, grad=True), scale=2.0)))


@pytest.mark.parametrize("make", [torch.ones, lambda n: hybrid.Tensor(np.ones(n))])
def test_a_returned_argument_is_itself(make):
    kernel, x, y = hybrid.kernel("def f(x, y):\n    y[0] += x[0]\n    return y, x"), make(2), make(2)
    first, second = kernel(x, y)
    assert first is y and second is x and float(y[0]) == 2


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_repeated_call_notices_what_has_changed(is_recorded):
    scaled = hybrid.kernel(lambda x, gain: x * gain)
    x = torch.arange(6.0).reshape(2, 3).requires_grad_(is_recorded)
    negated = torch.complex(x, x).conj().imag
    for tensor in (x, x.T, x.double(), x[:, 1:], negated if is_recorded else -x):
        for gain in (2.0, 3.0, 4, np.float32(5), np.float32(6), True):
            found, expected = scaled(tensor, gain), tensor * float(gain)
            assert torch.equal(found, expected) and found.requires_grad == is_recorded
            if is_recorded:
                assert torch.equal(*(torch.autograd.grad(y, x, y.detach(), True)[0] for y in (found, expected)))


def test_a_lazily_negated_tensor_is_not_shared():
    with pytest.raises(hybrid.ShapeError, match="not in its memory"):
        hybrid.Tensor(torch.tensor([1 + 2j]).conj().imag)


def test_lengths_that_depend_on_data(compiled):
    def reference(x, count):
        return x[torch.arange(count) % len(x)] ** 2

    for count in (3, 50, 3):
        found = with_gradients(lambda x, count=count: dynamic.REPEATED(x, torch.tensor([count]))[:, 0], normal(5))
        assert_close(found, with_gradients(lambda x, count=count: reference(x, count), normal(5)))
    with pytest.raises(Exception, match=r"(?s)must know shapes ahead.*return y, count"):
        compiled(dynamic.POSITIVE)(normal(5))


def test_a_compiled_graph_reads_a_captured_array_and_draws_a_key_on_each_call(compiled):
    held, scaled = dynamic.scaling()
    function, x = compiled(lambda x: (scaled(x), dynamic.globally_noisy(x))), normal(3, grad=True)
    torch.manual_seed(0)
    wanted = [dynamic.globally_noisy(x) for _ in range(2)]
    torch.manual_seed(0)
    for noisy in wanted:
        held.weights += 1
        found = function(x)
        assert_close(found, (x @ torch.tensor(held.weights), noisy))
        assert_close(torch.autograd.grad(found[1].sum(), x)[0] * x, noisy)
    assert not torch.equal(*wanted)
    assert torch.equal(*(dynamic.noisy(x, torch.Generator().manual_seed(1)) for _ in range(2)))
    held.weights = np.ones(3)
    with pytest.raises(hybrid.HybridError, match=r"torch\.compiler\.reset"):
        function(x)
