"""Ten operators that people train with, as they first write them, beside what they would use in PyTorch."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.libraries import functional, torch
from benchmarks.rows import (
    Array,
    Function,
    Row,
    normal,
    with_backward,
)
from hybrid import exp, log, output_tensor, sigmoid, tanh

BLOCK = 64
_CHUNK = 32  # steps of the delta rule that its peer solves at once


def ctc(logp, targets, in_len, tgt_len):
    """Connectionist temporal classification: the loss of each sequence, summed over all of its alignments."""
    T, B, _ = logp.shape
    S = 2 * targets.shape[1] + 1
    loss = output_tensor((B,), logp.dtype)
    for b in range(B):
        alpha = np.full((T, S), -np.inf, logp.dtype)
        L = 2 * tgt_len[b] + 1
        alpha[0, 0] = logp[0, b, 0]
        alpha[0, 1] = logp[0, b, targets[b, 0]]
        for t in range(1, in_len[b]):
            for s in range(L):
                label = targets[b, s // 2] if s % 2 == 1 else 0
                a = alpha[t - 1, s]
                if s > 0:
                    a = np.logaddexp(a, alpha[t - 1, s - 1])
                if s > 2 and s % 2 == 1 and label != targets[b, s // 2 - 1]:
                    a = np.logaddexp(a, alpha[t - 1, s - 2])
                alpha[t, s] = a + logp[t, b, label]
        loss[b] = -np.logaddexp(alpha[in_len[b] - 1, L - 1], alpha[in_len[b] - 1, L - 2])
    return loss


def rnnt(logits, targets, in_len, tgt_len):
    """A transducer's loss, with its log-softmax."""
    B, T, U1, _ = logits.shape
    loss = output_tensor((B,), logits.dtype)
    for b in range(B):
        lse = np.zeros((T, U1), logits.dtype)
        for t in range(in_len[b]):
            for u in range(tgt_len[b] + 1):
                m = logits[b, t, u].max()
                lse[t, u] = m + log(np.exp(logits[b, t, u] - m).sum())
        alpha = np.zeros((T, U1), logits.dtype)
        for t in range(in_len[b]):
            for u in range(tgt_len[b] + 1):
                if t == 0 and u == 0:
                    continue
                stay = alpha[t - 1, u] + logits[b, t - 1, u, 0] - lse[t - 1, u] if t > 0 else -np.inf
                emit = alpha[t, u - 1] + logits[b, t, u - 1, targets[b, u - 1]] - lse[t, u - 1] if u > 0 else -np.inf
                alpha[t, u] = np.logaddexp(stay, emit)
        t, u = in_len[b] - 1, tgt_len[b]
        loss[b] = -(alpha[t, u] + logits[b, t, u, 0] - lse[t, u])
    return loss


def causal(q, k, v):
    """Causal attention, a row at a time."""
    B, H, T, D = q.shape
    o = output_tensor(q.shape, q.dtype)
    for b in range(B):
        for h in range(H):
            for i in range(T):
                s = np.zeros(T, np.float32)
                m = -np.inf
                for j in range(i + 1):
                    dot = 0.0
                    for d in range(D):
                        dot += q[b, h, i, d] * k[b, h, j, d]
                    s[j] = dot / math.sqrt(D)
                    m = max(m, s[j])
                total = 0.0
                for j in range(i + 1):
                    s[j] = exp(s[j] - m)
                    total += s[j]
                for d in range(D):
                    acc = 0.0
                    for j in range(i + 1):
                        acc += s[j] * v[b, h, j, d]
                    o[b, h, i, d] = acc / total
    return o


def flash_blocked(q, k, v, slopes, window):
    """Attention over a sliding window with ALiBi slopes, in blocks, with a running maximum and sum."""
    B, H, T, D = q.shape
    o = output_tensor(q.shape, q.dtype)
    for b in range(B):
        for h in range(H):
            for i0 in range(0, T, BLOCK):
                qi = q[b, h, i0 : i0 + BLOCK]
                m = np.full(BLOCK, -1e30, np.float32)
                total = np.zeros(BLOCK, np.float32)
                acc = np.zeros((BLOCK, D), np.float32)
                for j0 in range(max(0, i0 - window), i0 + BLOCK, BLOCK):
                    s = qi @ k[b, h, j0 : j0 + BLOCK].T / math.sqrt(D)
                    dist = (i0 + np.arange(BLOCK))[:, None] - (j0 + np.arange(BLOCK))[None, :]
                    s = np.where((dist >= 0) & (dist < window), s - slopes[h] * dist.astype(np.float32), -np.inf)
                    m_new = np.maximum(m, s.max(axis=1))
                    p = np.exp(s - m_new[:, None])
                    c = np.exp(m - m_new)
                    total = total * c + p.sum(axis=1)
                    acc = acc * c[:, None] + p @ v[b, h, j0 : j0 + BLOCK]
                    m = m_new
                o[b, h, i0 : i0 + BLOCK] = acc / total[:, None]
    return o


def linear_ce(x, w, target):
    """A linear layer and its cross-entropy, which never holds more than one row of logits."""
    N, D = x.shape
    V = w.shape[0]
    loss = output_tensor((N,), np.float32)
    for n in range(N):
        logits = np.zeros(V, np.float32)
        for c in range(V):
            for d in range(D):
                logits[c] += x[n, d] * w[c, d]
        m = logits.max()
        loss[n] = m + log(np.exp(logits - m).sum()) - logits[target[n]]
    return loss


def lstm(x, w_ih, w_hh, bias):
    """One layer, from a state of zeros."""
    T, B, _ = x.shape
    H = w_hh.shape[1]
    y = output_tensor((T, B, H), x.dtype)
    h = np.zeros((B, H), x.dtype)
    c = np.zeros((B, H), x.dtype)
    for t in range(T):
        g = x[t] @ w_ih.T + h @ w_hh.T + bias
        c = sigmoid(g[:, H : 2 * H]) * c + sigmoid(g[:, :H]) * tanh(g[:, 2 * H : 3 * H])
        h = sigmoid(g[:, 3 * H :]) * tanh(c)
        y[t] = h
    return y


def deltanet(q, k, v, beta):
    """Linear attention with the delta rule."""
    B, H, T, D = q.shape
    o = output_tensor(v.shape, v.dtype)
    for b in range(B):
        for h in range(H):
            S = np.zeros((D, D), np.float32)
            for t in range(T):
                u = beta[b, h, t] * (v[b, h, t] - k[b, h, t] @ S)
                S += np.outer(k[b, h, t], u)
                o[b, h, t] = q[b, h, t] @ S
    return o


def route(logits, k):
    """A mixture of experts' router: the best `k` of each row, and their softmax."""
    N, _ = logits.shape
    weights = output_tensor((N, k), logits.dtype)
    experts = output_tensor((N, k), np.int64)
    for n in range(N):
        row = logits[n].copy()
        top = np.zeros(k, logits.dtype)
        for s in range(k):
            e = row.argmax()
            top[s], experts[n, s] = row[e], e
            row[e] = -np.inf
        p = np.exp(top - top[0])
        weights[n] = p / p.sum()
    return weights, experts


def embedding(table, ids):
    y = output_tensor((ids.shape[0], table.shape[1]), table.dtype)
    for n in range(ids.shape[0]):
        y[n] = table[ids[n]]
    return y


def splat(mean, conic, opacity, colour, height, width):
    """Gaussians in two dimensions, blended from front to back."""
    image = output_tensor((height, width, 3), colour.dtype)
    for y in range(height):
        for x in range(width):
            T = 1.0
            for g in range(mean.shape[0]):
                dx, dy = mean[g, 0] - x, mean[g, 1] - y
                power = -0.5 * (conic[g, 0] * dx * dx + conic[g, 2] * dy * dy) - conic[g, 1] * dx * dy
                alpha = min(0.99, opacity[g] * exp(power))
                if alpha < 1 / 255:
                    continue
                if T * (1 - alpha) < 1e-4:
                    break
                for c in range(3):
                    image[y, x, c] += colour[g, c] * alpha * T
                T *= 1 - alpha
    return image


def _lengths(rng: Generator, batch: int, longest: int, least_share: float) -> np.ndarray:
    return rng.integers(int(longest * least_share), longest + 1, batch)


def _ctc_inputs(rng: Generator, length: int, batch: int, classes: int, labels: int) -> list[Any]:
    lengths = _lengths(rng, batch, length, 0.75), _lengths(rng, batch, labels, 0.5)
    return [*normal(rng, (length, batch, classes)), rng.integers(1, classes, (batch, labels)), *lengths]


def _rnnt_inputs(rng: Generator, batch: int, length: int, labels: int, classes: int) -> list[Any]:
    lengths = _lengths(rng, batch, length, 0.9), _lengths(rng, batch, labels, 0.9)
    return [*normal(rng, (batch, length, labels + 1, classes)), rng.integers(1, classes, (batch, labels)), *lengths]


def _flash_blocked_inputs(rng: Generator, window: int, *shape: int) -> list[Any]:
    return [*normal(rng, shape, shape, shape), np.float32(0.5 ** np.arange(1, shape[1] + 1)), window]


def _linear_ce_inputs(rng: Generator, rows: int, width: int, classes: int) -> list[Any]:
    x, w = normal(rng, (rows, width), (classes, width))
    return [x, w * 0.06, rng.integers(0, classes, rows)]


def _lstm_inputs(rng: Generator, length: int, batch: int, width: int) -> list[Any]:
    x, w_ih, w_hh, bias = normal(rng, (length, batch, width), (4 * width, width), (4 * width, width), (4 * width,))
    return [x, w_ih * 0.05, w_hh * 0.05, bias * 0.1]


def _deltanet_inputs(rng: Generator, *shape: int) -> list[Any]:
    q, k, v = normal(rng, shape, shape, shape)
    return [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, rng.random(shape[:-1], "float32")]


def _route_inputs(rng: Generator, tokens: int, experts: int, k: int) -> list[Any]:
    """A logit's last bits are its expert's number, since the libraries differ on a tie."""
    (logits,) = normal(rng, (tokens, experts))
    bits = logits.view("int32")
    bits += np.arange(experts, dtype="int32") - bits % experts
    return [logits, k]


def _embedding_inputs(rng: Generator, words: int, width: int, tokens: int) -> list[Any]:
    return [*normal(rng, (words, width)), rng.integers(0, words, tokens)]


def _splat_inputs(rng: Generator, count: int, size: int) -> list[Any]:
    mean, conic = rng.uniform(0, size, (count, 2)), rng.uniform((0.02, 0, 0.02), (0.07, 0.01, 0.07), (count, 3))
    return [*map(np.float32, (mean, conic, rng.random(count), rng.random((count, 3)))), size, size]


def _torch_ctc(logits: Array, targets: Array, in_len: Array, tgt_len: Array) -> Array:
    return functional.ctc_loss(logits.log_softmax(-1), targets, in_len, tgt_len, reduction="none")


def _torch_rnnt(logits: Array, targets: Array, in_len: Array, tgt_len: Array) -> Array:
    """A row of the table at a time, as a cumulative sum of probabilities."""
    batch, length, labels, _ = logits.shape
    logp = logits.log_softmax(-1)
    blank = logp[..., 0]
    emit = logp[:, :, :-1].gather(3, targets[:, None, :, None].expand(batch, length, labels - 1, 1))[..., 0]
    emitted, blanks = functional.pad(emit.cumsum(2), (1, 0)).unbind(1), blank.unbind(1)
    rows = [emitted[0]]
    for t in range(1, length):
        rows.append(emitted[t] + torch.logcumsumexp(rows[-1] + blanks[t - 1] - emitted[t], 1))
    return -(torch.stack(rows, 1) + blank)[torch.arange(batch, device=logits.device), in_len - 1, tgt_len]


def _torch_causal(q: Array, k: Array, v: Array) -> Array:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


@cache
def _window_mask(slopes: Array, length: int, window: int) -> Array:
    """A model would make it once, so it counts neither as time nor as memory."""
    places = torch.arange(length, device=slopes.device)
    distance = places[:, None] - places
    return (-slopes[:, None, None] * distance).masked_fill((distance < 0) | (distance >= window), -math.inf)[None]


def _torch_flash_blocked(q: Array, k: Array, v: Array, slopes: Array, window: int) -> Array:
    return functional.scaled_dot_product_attention(q, k, v, _window_mask(slopes, q.shape[2], window))


def _torch_linear_ce(x: Array, w: Array, target: Array) -> Array:
    return functional.cross_entropy(x @ w.T, target, reduction="none")


def _torch_lstm(x: Array, w_ih: Array, w_hh: Array, bias: Array) -> Array:
    """The fused operator behind `nn.LSTM`."""
    zero, weights = x.new_zeros(1, x.shape[1], w_hh.shape[1]), [w_ih, w_hh, bias, torch.zeros_like(bias)]
    with torch.set_grad_enabled(x.requires_grad):  # or it keeps what a backward pass would need
        return torch.lstm(x, (zero, zero), weights, True, 1, 0.0, x.requires_grad, False, False)[0]


def _torch_deltanet(q: Array, k: Array, v: Array, beta: Array) -> Array:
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


def _torch_route(logits: Array, k: int) -> Array:
    return logits.topk(k).values.softmax(-1)


def _torch_embedding(table: Array, ids: Array) -> Array:
    return functional.embedding(ids, table)


def _torch_splat(mean: Array, conic: Array, opacity: Array, colour: Array, height: int, width: int) -> Array:
    across, down = (torch.arange(count, device=mean.device) for count in (width, height))
    dx, dy = mean[:, 0] - across[None, :, None], mean[:, 1] - down[:, None, None]
    power = -0.5 * (conic[:, 0] * dx * dx + conic[:, 2] * dy * dy) - conic[:, 1] * dx * dy
    alpha = (opacity * power.exp()).clamp(max=0.99)
    alpha = alpha * (alpha >= 1 / 255)
    after = (1 - alpha).cumprod(-1)
    return (alpha * after / (1 - alpha) * (after >= 1e-4)) @ colour


def operator(
    kernel: Function, shapes: Any, small: Any, peer: Function, count: int, compiles: bool = False, **more: Any
) -> Row:
    """The first `count` arguments are differentiated. A peer that is one operator, or a long loop, is not compiled."""
    # float32 and float64 may put a term on different sides of a threshold.
    usual = {"tolerance": 2e-3, "torch": [peer], "compiled": [peer] * compiles, "routes": ["to_torch"]}
    return Row(kernel, shapes, small, **usual | {"wanted": (*range(count),)} | more)


def of_the_batch(x: Array, *_: Any) -> tuple[int, ...]:
    return x.shape[:1]


_ROWS = [
    operator(
        ctc, (200, 16, 64, 40), (7, 2, 4, 2), _torch_ctc, 1, make=_ctc_inputs, output=lambda x, *_: x.shape[1:2],
        around=lambda loss: lambda logits, *others: loss(logits.log_softmax(-1), *others), gpu=(200, 512, 64, 40),
    ),
    operator(
        rnnt, (8, 100, 30, 256), (2, 3, 2, 4), _torch_rnnt, 1, make=_rnnt_inputs, output=of_the_batch,
        gpu=(96, 100, 30, 256),
    ),
    operator(causal, [(1, 8, 512, 64)] * 3, [(1, 2, 4, 3)] * 3, _torch_causal, 3, gpu=[(4, 16, 2048, 64)] * 3),
    operator(
        flash_blocked, (256, 1, 8, 1024, 64), (64, 1, 1, 192, 2), _torch_flash_blocked, 3, make=_flash_blocked_inputs,
        gpu=(256, 4, 16, 2048, 64),
    ),
    operator(
        linear_ce, (512, 256, 16384), (3, 4, 5), _torch_linear_ce, 2, compiles=True, make=_linear_ce_inputs,
        output=of_the_batch, gpu=(8192, 1024, 32768),
    ),
    operator(lstm, (64, 16, 256), (3, 2, 2), _torch_lstm, 4, make=_lstm_inputs, gpu=(128, 256, 512)),
    operator(
        deltanet, (2, 4, 512, 64), (1, 1, 64, 2), _torch_deltanet, 4, make=_deltanet_inputs, gpu=(16, 16, 1024, 64),
    ),
    operator(
        route, (8192, 64, 4), (3, 5, 2), _torch_route, 1, make=_route_inputs, output=lambda x, k: (len(x), k),
        around=lambda router: lambda *inputs: router(*inputs)[0], gpu=(524288, 64, 4),
    ),
    operator(
        embedding, (30000, 256, 16384), (4, 3, 6), _torch_embedding, 1, make=_embedding_inputs,
        output=lambda table, ids: (len(ids), table.shape[1]), gpu=(50000, 1024, 65536),
    ),
    operator(
        splat, (512, 96), (5, 4), _torch_splat, 4, compiles=True, make=_splat_inputs,
        output=lambda *given: (*given[-2:], 3), gpu=(1024, 384),
    ),
]  # fmt: skip
TRAINING = with_backward({row.kernel.__name__: row for row in _ROWS})
