"""Programs that must be refused, each with one short message that shows the line, the place and a remedy."""

import numpy as np
import pytest

import hybrid
from hybrid import CompileError, ShapeError
from hybrid.frontends import limits
from tests.support.agreement import agreed, function_text, translation_of

ARGUMENTS = np.ones(4, "float32"), np.ones((2, 3), "int32"), 2
BEFORE = """
import hybrid
CONFIG, SHARED = {}, [1]
def endless(v): return endless(v)
def two(a, b): return a
def partial(v):
    if v > 0: return v
@hybrid.kernel(strict=True)
def exact(v): return v
"""

# A body for f(x, m, n), what the caret marks, and part of the message.
REFUSED = [
    ("return x[0] + totl", "totl", "unknown name `totl`"),
    ("total = 1 ;; return totl", "totl", "Did you mean `total`?"),
    ("t += 1", "t", "used before it is assigned"),
    ("return 'é' and oops", "oops", "unknown name"),
    ("return {v for v in x}", "{v for v in x}", "a dict or set"),
    ("class C: pass", "class C: pass", "a class"),
    ("import no_such_module", "import no_such_module", "ModuleNotFoundError"),
    ("try: pass ;; finally: pass", "try: pass", "`try`"),
    ("yield 1", "yield 1", "generator"),
    ("with x: pass", "with x: pass", "only attr"),
    ("raise KeyboardInterrupt", "raise KeyboardInterrupt", "takes one message"),
    ("x.flags = 1", "x.flags", "only a name or a tensor's element"),
    ("t = (0,) ;; t[0] += 1", "t[0]", "cannot store into a tuple"),
    ("print(x)", "print(x)", ".interpret"),
    ("return np.fft.fft(x)", "np.fft.fft(x)", "transform outside the kernel"),
    ("return x.tobytes()", "x.tobytes", "no attribute `tobytes`"),
    ("return math.expp(1)", "math.expp", "no attribute `expp`"),
    ("return n(1)", "n(1)", "cannot be called"),
    ("return exp(1, 2)", "exp(1, 2)", "wrong arguments for exp"),
    ("return two(1)", "two(1)", "Call it as two(a, b)"),
    ("return endless(1)", "endless(v)", "cannot recurse"),
    ("return f(x, m, n)", "f(x, m, n)", "cannot recurse"),
    ("return 1 + partial(x[0])", "partial(x[0])", "float32 or None, by the path taken"),
    ("return exact(x[0])", "exact(x[0])", "strict=True"),
    ("return CONFIG['rate']", "CONFIG['rate']", "KeyError"),
    ("return x[0, 0]", "x[0, 0]", "has rank 1"),
    ("x[0] = m[0]", "x[0]", "a tensor of rank 1"),
    ("return x[x[0]]", "x[x[0]]", "must be an integer"),
    ("return x[n > 0]", "x[n > 0]", "takes it for a mask"),
    ("return x.shape[1]", "x.shape[1]", "no item 1"),
    ("a, b = x.shape", "a, b", "cannot unpack 1 values"),
    ("return x[0] & 1", "x[0] & 1", "needs integers"),
    ("return ceil_div(m, 'a')", "ceil_div(m, 'a')", "expected a number"),
    ("return 10**400", "10**400", "too large"),
    ("return x[0] == (1, 2)", "x[0] == (1, 2)", "Use `in`"),
    ("if x: pass", "x", "expected a number"),
    ("for i in n: pass", "n", "cannot loop over"),
    ("for i in range(0, 4, 0): pass", "range(0, 4, 0)", "step of a range is zero"),
    ("for i in const_range(m[0, 0]): pass", "const_range(m[0, 0])", "known while compiling"),
    ("z = zip(x, x)", "z", "iterator cannot be kept"),
    ("t = x ;; if x[0]: t = m ;; return t", "t", "rank 2 and dtype int32 or a tensor of rank 1"),
    ("return x if x[0] else m", "x if x[0] else m", "rank 1 and dtype float32 or"),
    ("return 'text'", "'text'", "cannot return"),
    ("y = allocate(2, 'U3')", "allocate(2, 'U3')", "not a supported dtype"),
    ("y = allocate(2, 3)", "allocate(2, 3)", "extents of a shape in one tuple"),
    ("SHARED.append(1)", "SHARED.append(1)", "Make a copy of it"),
    ("t = [1] ;; for v in t: t.append(v)", "for v in t: t.append(v)", "changes the length"),
    ("t = [] ;; for v in m: t.append(v) ;; m[0] = 1", "m[0]", "Put a `.copy()`"),
    ("t = [] ;; for v in m[0]: t.append(x[:v])", "t.append(x[:v])", "length depends on data"),
    ("t = [] ;; for v in x: ;; > y = x + v ;; > t.append(y) ;; y[0] = 9", "y[0]", "Put a `.copy()`"),
    ("t = [m] ;; for v in x: t.append(t[-1] / 2)", "t[-1]", "differ in dtype"),
    ("x[0] = 1j", "x[0]", "Take `z.real`"),
    ("return x[x]", "x[x]", "must hold integers or bools"),
    ("return x[m[0] > 0]", "x[m[0] > 0]", "a mask of length 3"),
    ("return n.shape", "n.shape", "Pass an array"),
    ("t = None ;; return t.shape", "t.shape", "test for None"),
    ("y = allocate(n - 3)", "allocate(n - 3)", "negative extent"),
    ("y = allocate(4 // (n - 2))", "allocate(4 // (n - 2))", "divides by zero"),
    ("y = allocate((2**40, 2**40))", "allocate((2**40, 2**40))", "too large"),
    ("y = allocate((1,) * 13)", "allocate((1,) * 13)", "over 12 axes"),
    ("x[:] = m[0]", "x[:]", "does not broadcast"),
    ("for i in const_range(10**18): pass", "const_range(10**18)", "at most 1024"),
    ("t = (1,) * 10**9", "(1,) * 10**9", "over 4096 items"),
    ("t = 1 ;; for i in const_range(99): t = t, t", "t, t", "over 4096 items"),
    ("for i in const_range(999): ;; > for j in const_range(999): pass", "pass", "over 5000 statements"),
    ("for t in grid((2,) * 11): m[:] = 0", "m[:]", "loops nest over 12"),
]


@pytest.mark.parametrize(("body", "marked", "words"), REFUSED, ids=[case[0] for case in REFUSED])
def test_refused(body, marked, words):
    text = function_text(body, "x, m, n", BEFORE)
    with pytest.raises((CompileError, ShapeError)) as caught:
        hybrid.kernel(text)(*ARGUMENTS)
    assert words in str(caught.value)
    _, place, line, caret, remedy = str(caught.value).splitlines()
    assert text.splitlines()[int(place.rpartition("line ")[2]) - 1].strip() == line.strip()
    assert line[caret.index("^") : len(caret)] == marked
    assert remedy.endswith((".", "?"))


def nested_loops(count):
    return function_text(" ;; ".join(f"{'>' * n} for i{n} in range(2):" for n in range(count)) + " x[0] += 1")


def branches(count):
    return function_text(" ;; ".join(f"{'el' * bool(n)}if x[0] == {n}: x[{n % 3}] = {n}" for n in range(count)))


def calls(count, each=1):
    chain = "".join(f"def g{n}(v): return {' + '.join([f'g{n + 1}(v)'] * each)}\n" for n in range(count - 1))
    return function_text("return g0(x[0])", before=f"{chain}def g{count - 1}(v): return v")


@pytest.mark.parametrize(
    ("program", "most"),
    [(nested_loops, limits.DEEPEST_LOOP), (branches, limits.DEEPEST_BLOCK), (calls, limits.DEEPEST_CALL)],
)
def test_a_kernel_at_the_limit_compiles(program, most):
    agreed(program(most), np.ones(4), compiled=True)
    with pytest.raises(CompileError, match=f"over {most} deep"):
        translation_of(hybrid.kernel(program(most + 1)), np.ones(4))


def test_the_longest_expression_compiles():
    agreed(function_text("return " + " - ".join(["x[1]"] * 195)), np.ones(4), compiled=True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (function_text("pass ;; " * 150_000 + "pass"), "characters long"),
        (function_text("return " + " + ".join(["x[0]"] * 250)), "nests over 200"),
        (function_text("return " + " + ".join(["x[0]"] * 50_000)), "nests over 200"),
        (function_text("return " + "(" * 300 + "1" + ")" * 300), "nested"),
        (calls(16, each=3), "over 5000 statements"),
        ("def f(x):\nreturn x", "line 2"),
        ("x = 1", "defines no function"),
        ("def f(x=1 / 0): pass", "ZeroDivisionError"),
        (len, "cannot be made from"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_source(text, words):
    with pytest.raises(CompileError, match=words):
        hybrid.kernel(text)(np.ones(4))


def test_a_function_in_a_file_is_shown_in_that_file():
    def gather(x):
        return x[0] + x[0.5]

    with pytest.raises(CompileError) as caught:
        hybrid.kernel(gather)(np.ones(4))
    assert f'File "{__file__}", line {gather.__code__.co_firstlineno + 1}\n' in str(caught.value)


@pytest.mark.parametrize(
    ("line", "error", "words"),
    [
        ("return x[m[0, 0] + 4]", IndexError, "index 5 is out of range for axis 0 of `x`, of length 4"),
        ("return ceil_div(n, m[0, 0] - 1)", ZeroDivisionError, "by zero"),
        ("assert x[0] < 0, 'must be {negative}'", AssertionError, "must be {negative}"),
        ("if x[0]: raise RuntimeError('no')", RuntimeError, "no"),
    ],
)
def test_faults_show_the_users_line(line, error, words):
    with pytest.raises(error) as caught:
        hybrid.kernel(function_text(line, "x, m, n"))(*ARGUMENTS)
    assert words in str(caught.value) and line in str(caught.value)
