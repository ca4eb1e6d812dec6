"""What people would use in PyTorch in place of the training operators. In float64, each is also the reference."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 32  # steps of the delta rule that are solved at once


def ctc(logits: Tensor, targets: Tensor, in_len: Tensor, tgt_len: Tensor) -> Tensor:
    return functional.ctc_loss(logits.log_softmax(-1), targets, in_len, tgt_len, reduction="none")


def rnnt(logits: Tensor, targets: Tensor, in_len: Tensor, tgt_len: Tensor) -> Tensor:
    """A row of the table at a time, as a cumulative sum of probabilities."""
    batch, length, labels, _ = logits.shape
    logp = logits.log_softmax(-1)
    blank = logp[..., 0]
    emit = logp[:, :, :-1].gather(3, targets[:, None, :, None].expand(batch, length, labels - 1, 1))[..., 0]
    emitted, blanks = functional.pad(emit.cumsum(2), (1, 0)).unbind(1), blank.unbind(1)
    rows = [emitted[0]]
    for t in range(1, length):
        rows.append(emitted[t] + torch.logcumsumexp(rows[-1] + blanks[t - 1] - emitted[t], 1))
    return -(torch.stack(rows, 1) + blank)[torch.arange(batch), in_len - 1, tgt_len]


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


@cache
def _window_mask(slopes: Tensor, length: int, window: int) -> Tensor:
    """A model would make it once, so it counts neither as time nor as memory."""
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return (-slopes[:, None, None] * distance).masked_fill((distance < 0) | (distance >= window), -math.inf)[None]


def flash_blocked(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, window: int) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, _window_mask(slopes, q.shape[2], window))


def linear_ce(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(x @ w.T, target, reduction="none")


def lstm(x: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor) -> Tensor:
    """The fused operator behind `nn.LSTM`."""
    zero, weights = x.new_zeros(1, x.shape[1], w_hh.shape[1]), [w_ih, w_hh, bias, torch.zeros_like(bias)]
    return torch.lstm(x, (zero, zero), weights, True, 1, 0.0, torch.is_grad_enabled(), False, False)[0]


def deltanet(q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    """The chunked form, in which a triangular solve stands for a chunk's steps."""
    q, k, v, beta = (each.unflatten(2, (-1, _CHUNK)) for each in (q, k, v, beta[..., None]))
    overlaps, terms = (k * beta @ k.mT).tril(-1), torch.cat([k * beta, v * beta], -1)
    w, u = torch.linalg.solve_triangular(overlaps, terms, upper=False, unitriangular=True).chunk(2, -1)
    state, out = q.new_zeros(*q.shape[:2], q.shape[-1], q.shape[-1]), []
    for q_i, k_i, w_i, u_i, scores in zip(*(each.unbind(2) for each in (q, k, w, u, (q @ k.mT).tril())), strict=True):
        change = u_i - w_i @ state
        out.append(q_i @ state + scores @ change)
        state = state + k_i.mT @ change
    return torch.cat(out, 2)


def route(logits: Tensor, k: int) -> Tensor:
    return logits.topk(k).values.softmax(-1)


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    return functional.embedding(ids, table)


def splat(mean: Tensor, conic: Tensor, opacity: Tensor, colour: Tensor, height: int, width: int) -> Tensor:
    dx, dy = mean[:, 0] - torch.arange(width)[None, :, None], mean[:, 1] - torch.arange(height)[:, None, None]
    power = -0.5 * (conic[:, 0] * dx * dx + conic[:, 2] * dy * dy) - conic[:, 1] * dx * dy
    alpha = (opacity * power.exp()).clamp(max=0.99)
    alpha = alpha * (alpha >= 1 / 255)
    after = (1 - alpha).cumprod(-1)
    return (alpha * after / (1 - alpha) * (after >= 1e-4)) @ colour
