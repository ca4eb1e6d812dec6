"""A softmax over segments of any length, written a statement at a time with the IR builder, for any sizes."""

import numpy as np

import hybrid
from hybrid import te


def segment_softmax(ins, outs):
    """Segment `s` is `scores[starts[s] : starts[s + 1]]`."""
    ib = hybrid.ir_builder.create()
    scores, starts, y = map(ib.buffer_ptr, (*ins, *outs))
    with ib.for_range(0, ins[1].shape[0] - 1, name="s") as s:
        peak, total = (ib.allocate("float32", (1,), name, scope="local") for name in ("peak", "total"))
        peak[0] = te.min_value("float32")
        with ib.for_range(starts[s], starts[s + 1]) as e:
            peak[0] = te.max(peak[0], scores[e])
        with ib.for_range(starts[s], starts[s + 1]) as e:
            y[e] = te.exp(scores[e] - peak[0])
            total[0] += y[e]
        with ib.for_range(starts[s], starts[s + 1]) as e:
            y[e] /= total[0]
    return ib.get()


def built():
    scores = te.placeholder((te.size_var("edges"),), name="scores")
    starts = te.placeholder((te.size_var("bounds"),), "int32", "starts")
    y = te.extern(scores.shape, [scores, starts], segment_softmax, dtype="float32")
    return hybrid.build(te.create_schedule(y.op), [scores, starts, y])


if __name__ == "__main__":
    module, rng = built(), np.random.default_rng(0)
    for count in (5, 2000):
        starts = np.int32([0, *rng.integers(1, 40, count).cumsum()])
        scores = rng.standard_normal(starts[-1], "float32")
        module(scores, starts, y := np.empty_like(scores))
        expected = np.exp(scores) / np.add.reduceat(np.exp(scores), starts[:-1]).repeat(np.diff(starts))
        np.testing.assert_allclose(y, expected, rtol=1e-5)
        print(f"{count} segments, {len(scores)} scores")
    print("The results agree.")
