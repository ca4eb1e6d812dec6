"""What a forward pass keeps for its backward pass, and that every way of asking for a gradient still gets PyTorch's."""

import numpy as np
import pytest

import hybrid
from hybrid import Tensor, exp, log, output_tensor, tanh
from hybrid.ir.printer import show
from hybrid.transforms.autodiff import residuals
from hybrid.transforms.autodiff.backward import backward, keeping
from tests.support.stages import translated

torch = pytest.importorskip("torch")


def cross_entropy(x, w):
    loss = output_tensor((x.shape[0],), x.dtype)
    for n in range(x.shape[0]):
        logits = w @ x[n]
        loss[n] = log(np.exp(logits).sum()) - logits[0]
    return loss


def recurrent(x, w):
    y = output_tensor(x.shape, x.dtype)
    h = np.zeros(x.shape[1:], x.dtype)
    for t in range(x.shape[0]):
        h = tanh(x[t] + h @ w)
        y[t] = h
    return y


def product(a, b):
    return a @ b


def attention(q, k, v):
    o = output_tensor(q.shape, q.dtype)
    for i in range(q.shape[0]):
        p = np.exp(k @ q[i])
        o[i] = p @ v / p.sum()
    return o


def largest_score(x, w):
    y = output_tensor((x.shape[0],), x.dtype)
    for n in range(x.shape[0]):
        scores = w @ x[n]
        best = scores.max()
        for c in range(w.shape[0]):
            if scores[c] == best:
                y[n] += exp(best) * x[n, 0]
    return y


def behind_a_test(x, w):
    y = output_tensor((x.shape[0],), x.dtype)
    for n in range(x.shape[0]):
        if x[n].sum() > 0:
            y[n] = np.exp(w @ x[n]).sum()
    return y


def reference(x, w):
    logits = x @ w.T
    return logits.logsumexp(1) - logits[:, 0]


def kept_by(function, *shapes):
    program = translated(function, *(np.zeros(shape, "float32") for shape in shapes))
    forward = keeping(program, program.inputs)
    return forward, {tuple(n.value for n in each.shape) for each in forward.outputs[1:]}


@pytest.fixture
def cheap_memory(monkeypatch, tmp_path):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))  # its keys do not cover these prices
    monkeypatch.setattr(residuals, "LEAST_WORK", 0)
    monkeypatch.setattr(residuals, "BYTE_PRICE", 0.01)


def test_a_dear_product_is_kept_and_not_computed_again():
    forward, shapes = kept_by(cross_entropy, (256, 512), (1024, 512))
    assert (256, 1024) in shapes
    reverse = backward(forward, forward.inputs, forward.outputs[:1], residuals=len(forward.outputs) - 1)
    assert not any("x[" in line and "w[" in line for line in show(reverse.program).splitlines())


def test_a_recurrence_keeps_one_value_for_each_step():
    assert kept_by(recurrent, (32, 16, 512), (512, 512))[1] == {(32, 16, 512)}


def test_what_is_small_or_unread_or_cheap_for_its_size_is_not_kept():
    assert not kept_by(cross_entropy, (8, 8), (8, 8))[1]
    assert not kept_by(product, (256, 512), (512, 256))[1]
    assert (1024, 1024) not in kept_by(attention, *[(1024, 64)] * 3)[1]


def test_what_the_two_passes_could_disagree_on_is_not_kept(cheap_memory):
    assert kept_by(largest_score, (6, 300), (7, 300))[1] == {(6, 7)}
    assert (6, 7) not in kept_by(behind_a_test, (6, 300), (7, 300))[1]


def tensors(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(n, 5, dtype=torch.float64, generator=generator).requires_grad_() for n in (rows, 6)]


def gradients(function, *args, **options):
    return torch.autograd.grad((function(*args) ** 2).sum(), args, **options)


def test_torch_with_changing_sizes_and_every_backward_pass_last(cheap_memory):
    kernel, calls = hybrid.kernel(cross_entropy), [tensors(rows, rows) for rows in (3, 4, 7, 9, 3)]
    losses = [kernel(*args) for args in calls]
    assert all(len(loss.grad_fn.saved_tensors) > 2 for loss in losses)
    for loss, args in zip(losses, calls, strict=True):
        torch.testing.assert_close(torch.autograd.grad((loss**2).sum(), args), gradients(reference, *args))

    def second(function):
        return torch.autograd.grad(sum((g**2).sum() for g in gradients(function, *args, create_graph=True)), args)

    torch.testing.assert_close(second(kernel), second(reference))


def test_torch_with_saved_tensors_that_come_back_with_other_strides(cheap_memory):
    kernel, (x, w) = hybrid.kernel(cross_entropy), tensors(3)
    x = x.detach().T.contiguous().T.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        loss = kernel(x, w)
    torch.testing.assert_close(torch.autograd.grad((loss**2).sum(), (x, w)), gradients(reference, x, w))


def test_a_pullback_eagerly_and_in_a_graph_after_its_arguments_have_changed(cheap_memory):
    x, w = (each.detach().numpy().copy() for each in tensors(3))
    expected = [each.numpy() for each in gradients(reference, *tensors(3))]
    loss, pullback = hybrid.vjp(hybrid.kernel(cross_entropy), x, w)
    seed, x[:], w[:] = 2 * loss, 0, 0
    for found in (pullback(seed), hybrid.jit(pullback)(Tensor(seed))):
        for got, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(np.asarray(got), wanted)


def test_on_a_gpu(cheap_memory, gpu):
    x, w = (Tensor(each.detach().numpy()).to("cuda") for each in tensors(3))
    loss, pullback = hybrid.vjp(hybrid.kernel(cross_entropy), x, w)
    for got, wanted in zip(pullback(2 * loss), gradients(reference, *tensors(3)), strict=True):
        np.testing.assert_allclose(got.asnumpy(), wanted.numpy())
