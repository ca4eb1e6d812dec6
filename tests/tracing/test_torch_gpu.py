"""Calls on torch's GPU tensors, and CUDA graphs of them, on the emulator. tests/hardware has the real thing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import DeviceError, Tensor
from hybrid.dispatch.call import Call
from tests.support import dynamic_kernels as dynamic
from tests.support import framework_kernels as kernels
from tests.support.graph_kernels import sample

torch = pytest.importorskip("torch")
pytest.importorskip("cuda.bindings.driver")

from tests.support.emulator.device import EmulatorError, finish, recorded  # noqa: E402
from tests.support.emulator.libraries import FakeTorch, give, side_stream  # noqa: E402

X, INDEX = sample(8), np.array([4, -1, 0], "int32")


@pytest.fixture
def cuda(emulator, monkeypatch):
    return FakeTorch(monkeypatch)


def wave(x, scale=2.0):
    return np.sin(x * np.float32(scale)) * x


def test_a_repeated_call_is_a_shortcut_on_the_current_stream(cuda, monkeypatch):
    x, out, streams = cuda.array(X), cuda.array(X), [0, side_stream()]
    cuda.read(out)
    for is_repeated in (False, True):
        for cuda.stream in streams:
            version, scale = out._version, np.random.default_rng().random()
            with recorded() as calls:
                result = kernels.wave(x, scale)
                assert kernels.wave(result, scale, out=out) is out and out._version > version
            assert [stream for name, stream in calls if "Launch" in name] == [cuda.stream or 1] * 2
            assert_allclose(cuda.read(out), wave(wave(X, scale), scale), rtol=1e-4)
        if not is_repeated:
            monkeypatch.setattr(Call, "outputs", None)


def test_a_shortcut_sees_overlap_and_misalignment(cuda):
    values = sample(40)
    whole = cuda.array(values)
    for start in (16, 16, 17):
        kernels.scale_in_place(whole[start : start + 16], whole[:16])
        values[start : start + 16] *= values[:16]
    assert_array_equal(cuda.read(whole), values)
    with pytest.raises(hybrid.CompileError, match="shares memory"):
        kernels.scale_in_place(whole[4:20], whole[:16])


def test_temporaries_and_copies_are_torchs(cuda):
    x, index, out = cuda.array(X), cuda.array(INDEX), cuda.array(sample(6))
    with recorded() as calls:
        results = [kernels.gather(x, index) for _ in range(2)] + [kernels.gather(x, index, out=out[::2])]
    assert not [name for name, _ in calls if "Alloc" in name]
    assert_array_equal([*map(cuda.read, results)], [X[INDEX]] * 3)


def test_a_graph_replays_both_passes_of_a_kernel_that_it_loaded(cuda):
    x, cotangent = cuda.array(X).requires_grad_(), cuda.array(X + 1)
    fresh = hybrid.kernel(lambda x: x * x * np.float32(1.5))
    with cuda.graph() as replay:
        y = fresh(x)
        (gradient,) = torch.autograd.grad(y, x, cotangent)
    for values in (X * 2, X - 1):
        cuda.write(x, values)
        replay()
        assert_allclose([cuda.read(y), cuda.read(gradient)], [1.5 * values**2, 3 * values * (X + 1)], rtol=1e-5)


def test_an_index_fault_stops_a_replay_and_raises_elsewhere(cuda):
    x, index = cuda.array(X), cuda.array(INDEX)
    with cuda.graph() as replay:
        result = kernels.gather(x, index)
    replay()
    assert_array_equal(cuda.read(result), X[INDEX])
    cuda.write(index, [0, 8, 0])
    with pytest.raises(IndexError, match="index 8"):
        kernels.gather(x, index)
    replay()
    with pytest.raises(EmulatorError, match="assert"):
        finish()
    cuda.write(index, INDEX[::-1])
    replay()
    assert_array_equal(cuda.read(result), X[INDEX[::-1]])


def test_each_replay_draws_a_key(cuda, monkeypatch):
    def randint(low, high, shape, dtype, device):
        """As torch's does on a GPU, it draws again in each replay."""
        words, rng = torch.empty(shape, dtype=dtype, device=device), np.random.default_rng(0)
        give(cuda.stream, lambda: np.copyto(words.numpy(), rng.integers(low, high, shape)))
        return words

    x, seen = cuda.array(np.ones(8, "float32")), set()
    monkeypatch.setattr(torch, "randint", randint)
    with cuda.graph() as replay:
        result = dynamic.globally_noisy(x)
    for _ in range(3):
        replay()
        seen.update(cuda.read(result).tolist())
    assert len(seen) == 24 and 0 <= min(seen) <= max(seen) < 1


def test_what_a_replay_would_miss_is_refused_and_the_capture_survives(cuda):
    x, ours, (_, scaled) = cuda.array(X[:3]), Tensor(X[:3]).to("cuda"), dynamic.scaling()
    kernels.wave(ours, out=(spare := kernels.wave(ours)))
    with cuda.graph() as replay:
        for call, reason in (
            (lambda: scaled(x), "copies from the host"),
            (lambda: dynamic.POSITIVE(x), "length that depends on data"),
            (lambda: kernels.wave(ours), "default stream"),
            (lambda: kernels.wave(ours, out=spare), "default stream"),
            (lambda: kernels.wave(x, out=spare), "default stream"),
            (ours.asnumpy, "reads an array's values"),
        ):
            with pytest.raises(DeviceError, match=f"CUDA graph is being captured, but .*{reason}"):
                call()
        with pytest.raises(hybrid.CompileError, match="cannot record"):
            dynamic.noisy(x, np.random.default_rng())
        with pytest.raises(DeviceError, match="`profile` waits"), hybrid.profile():
            kernels.wave(x)
        result = kernels.wave(x)
    replay()
    assert_allclose(cuda.read(result), wave(X[:3]), rtol=1e-5)


def test_memory_that_is_let_go_during_a_capture_is_freed_afterwards(cuda):
    kept = [Tensor(X).to("cuda"), Tensor(X).to("cuda").__dlpack__(stream=side_stream())]
    with cuda.graph():
        kept.clear()
    with recorded() as calls:
        Tensor(X).to("cuda")
    assert [name for name, _ in calls].count("cuMemFreeAsync") == 3


def test_a_compiled_function_is_captured_again_when_a_captured_value_changes(cuda):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def with_graphs(module, _):
        """As `mode="reduce-overhead"` does, it captures the first call and replays it from then on."""
        kept = []

        def run(*inputs):
            if not kept:
                with cuda.graph() as replay:
                    kept.extend([replay, module(*inputs)])
            kept[0]()
            return kept[1]

        compiles.append(module)
        return make_boxed_func(run)

    factor, compiles, x = 2.0, [], cuda.array(X)
    scaled = hybrid.kernel(lambda x: x * factor)
    compiled = torch.compile(lambda x: scaled(x), backend=aot_autograd(fw_compiler=with_graphs), fullgraph=True)
    for factor in (2.0, 2.0, 3.0, 3.0):
        assert_array_equal(cuda.read(compiled(x)), X * factor)
    assert len(compiles) == 2


def test_inductor_is_shown_what_a_cuda_graph_cannot_hold():
    """It parts its graphs at a copy between devices, and at an operator that has the tag."""
    _, scaled = dynamic.scaling()

    class Module(torch.nn.Module):
        def forward(self, x, counts):
            return dynamic.globally_noisy(x), scaled(x), dynamic.TEMPORARY(x, counts)

    with torch._subclasses.FakeTensorMode():
        given = torch.empty(3, device="cuda"), torch.empty(1, dtype=torch.int64, device="cuda")
    calls = [node for node in torch.export.export(Module(), given).graph.nodes if "hybrid.call" in str(node.target)]
    assert {each.meta["val"].device.type for call in calls for each in call.args[0]} == {"cuda"}
    assert [torch.Tag.cudagraph_unsafe in call.target.tags for call in calls] == [False, False, True]
