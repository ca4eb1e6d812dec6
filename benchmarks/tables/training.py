"""Ten operators that people train with, as they first write them."""

import math

import numpy as np

from hybrid import exp, log, output_tensor, sigmoid, tanh

BLOCK = 64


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
