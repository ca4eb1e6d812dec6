"""Schedules that between them hold every kind of operation and step, and a function with every other kind of node.

`tests/stored/nodes_format_1.*` were saved from `samples()`. They are never written again: later formats add files.
"""

import math

import hybrid
from hybrid import te, tir


@hybrid.kernel
def running_sum(x):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        y[i] = x[i] + (y[i - 1] if i > 0 else 0)
    return y


def product():
    n = te.size_var("n")
    a, b, k = te.placeholder((n, 6), name="a"), te.placeholder((6, 5), name="b"), te.reduce_axis((0, 6), "k")
    c = te.compute((n, 5), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "c", attrs={"note": [1, 0.5, "text"]})
    d = te.compute((n, 5), lambda i, j: te.min(te.max(c[i, j], -math.inf), 40), "d")
    s = te.create_schedule(d.op)
    s.rfactor(c, s[c].split(k, 4)[1])
    copied = s.cache_read(c, "local", [d])
    io, jo, _, ji = s[d].tile(*d.op.axis, 2, 4)
    s[d].parallel(outer := s[d].fuse(io, jo))
    s[d].vectorize(ji)
    s[d].pragma(outer, "auto_unroll_max_step", 4)
    s[c].compute_at(s[d], outer)
    s[copied].compute_at(s[d], outer)
    return [s, a, b, d]


def recurrences():
    x, state = te.placeholder((7,), name="x"), te.placeholder((7,), name="state")
    sums = running_sum(x)
    first, step = te.compute((1,), lambda t: sums[t]), te.compute((7,), lambda t: state[t - 1] * 0.5 + sums[t])
    decayed = te.scan(first, step, state)

    def reverse(ins, outs):
        builder = hybrid.ir_builder.create()
        with builder.for_range(0, 7) as i:
            builder.buffer_ptr(outs[0])[i] = builder.buffer_ptr(ins[0])[6 - i]
        return builder.get()

    y = te.extern((7,), [decayed], reverse)
    s = te.create_schedule(y.op)
    s[sums].split(sums.op.axis[0], 3)
    s[first].fuse()
    s.create_group(step, state)
    return [s, x, y]


def intrinsics():
    row = te.placeholder((4,), name="row")
    doubled = te.compute((4,), lambda i: row[i] * 2)
    double = te.decl_tensor_intrin(doubled.op, lambda ins, outs: outs[0].vstore(0, ins[0].vload(0, "float32x4") * 2))
    x = te.placeholder((3, 4), name="x")
    twice = te.compute((3, 4), lambda i: double(x[i, 0:4]))
    y = te.compute((3, 4), lambda i, j: twice[i, j] * 2)
    s = te.create_schedule(y.op)
    s[y].tensorize(y.op.axis[1], double)
    s[y].bind(y.op.axis[0], te.thread_axis("blockIdx.x"))
    return [s, x, y]


def other_nodes():
    i, buffer, tensor = tir.Var("i"), tir.decl_buffer((4,), "int32", "data"), te.placeholder((4,), "int32")
    kinds = (tir.Div, tir.Mod, tir.FloorDiv, tir.FloorMod, tir.EQ, tir.NE, tir.LT, tir.LE, tir.GT, tir.GE)
    values = [kind(i, 3) for kind in kinds] + [tir.const(math.nan), tir.Cast("float16", i), tir.Let(i, 1, i)]
    values += [tir.Select(tir.Not(tir.Or(tir.And(i < 1, i < 2), i < 3)), 1, 2), tir.call_packed("f", buffer, "text")]
    values += [tir.Shuffle([tir.Broadcast(i, 2)], [1, 0]), tir.Load("int32", buffer.data, i)]
    values += [tir.Var("half", "float16") + i]
    body = tir.stmt_seq(
        *values,
        tir.While(i < 1, tir.IfThenElse(i < 0, tir.Break(), tir.Continue())),
        tir.ProducerStore(tensor, 1, [i]),
        tir.Prefetch(buffer, [tir.Range(0, 4)]),
        tir.MatchBuffer(tir.decl_buffer((2,), "int32"), buffer, [1], tir.Evaluate(0)),
    )
    body = tir.AttrStmt(buffer, "key", 1, tir.LetStmt(i, 2, tir.AssertStmt(i < 4, "too far", body)))
    return tir.PrimFunc([buffer], tir.Allocate.of(tir.decl_buffer((2,)), body), attrs={"global_symbol": "f"})


def samples():
    return {"product": product(), "recurrences": recurrences(), "intrinsics": intrinsics(), "others": other_nodes()}
