"""PyTorch, eager and compiled, through its own operators wherever it has one."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import hybrid
from benchmarks.peers import Adapter, Formulations
from benchmarks.peers.torch_further import FURTHER, FURTHER_EAGER
from benchmarks.pullbacks import joined
from benchmarks.tables.core import Workload


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # The fused CPU kernel needs a batch axis.
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], scale=0.125)[0].contiguous()


def _min_plus(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([(rows[:, :, None] + b).amin(1) for rows in a.split(8)])


FORMULATIONS: dict[str, Formulations] = FURTHER | {
    "matmul_f16": {"native": lambda a, b: a @ b, "in float32": lambda a, b: (a.float() @ b.float()).half()},
    "conv2d": {"conv2d": lambda x, w: functional.conv2d(x, w).contiguous()},
    "softmax": {"softmax": lambda x: x.softmax(-1)},
    "layernorm": {"layer_norm": lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias, 1e-5)},
    "residual_layernorm": {
        "layer_norm": lambda x, residual, gain, bias: functional.layer_norm(x + residual, gain.shape, gain, bias, 1e-5)
    },
    "bias_gelu": {"gelu": lambda x, bias, residual: functional.gelu(x + bias, approximate="tanh").add_(residual)},
    "column_sum": {"sum": lambda x: x.sum(0), "ones @ x": lambda x: x.new_ones(len(x)) @ x},
    "gather": {"index_select": lambda table, rows: table.index_select(0, rows)},
    "attention": {"scaled_dot_product_attention": _attention},
}

# Compiled, these rows use the reference: the compiler fuses its broadcast into the reduction.
EAGER_ONLY: dict[str, Formulations] = FURTHER_EAGER | {
    "pairwise_l1": {"cdist": lambda a, b: torch.cdist(a, b, p=1)},
    "min_plus": {"by rows": _min_plus, "broadcast": lambda a, b: (a[:, :, None] + b).amin(1)},
}


def _common(row: str, workload: Workload) -> Formulations:
    reference = workload.reference
    return FORMULATIONS.get(row, {"reference": lambda *arguments: reference(torch, *arguments).contiguous()})


def _eager(row: str, workload: Workload) -> Formulations:
    return EAGER_ONLY.get(row) or _common(row, workload)


def _compiled(row: str, workload: Workload) -> Formulations:
    # Rows share code objects, and past a limit of recompilations torch runs them eagerly.
    torch.compiler.reset()
    return {name: torch.compile(f, dynamic=False, fullgraph=True) for name, f in _common(row, workload).items()}


# torch.tensor copies into torch's own aligned memory.
EAGER = Adapter(_eager, torch.tensor, Tensor.numpy)
COMPILED = Adapter(_compiled, torch.tensor, Tensor.numpy)


def _both_passes(function: Callable[..., Tensor], *arguments: Tensor) -> tuple[Tensor, ...]:
    out = function(*arguments[:-1])
    return out.detach(), *(each.contiguous() for each in torch.autograd.grad(out, arguments[:-1], arguments[-1]))


def _with_backward(forward: Adapter) -> Adapter:
    return Adapter(
        lambda row, workload: {
            name: partial(_both_passes, f) for name, f in forward.formulations(row, workload).items()
        },
        partial(torch.tensor, requires_grad=True),
        lambda results: joined(each.detach() for each in results),
    )


EAGER_GRADIENTS, COMPILED_GRADIENTS = _with_backward(EAGER), _with_backward(COMPILED)
TO_TORCH = _with_backward(Adapter(lambda row, workload: {"to_torch": hybrid.to_torch(workload.kernel)}))
