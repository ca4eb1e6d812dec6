"""Generated source names the index arithmetic that it repeats, wherever the value cannot have changed."""

import ast

import pytest

from hybrid.codegen.cpu.function import with_shared_arithmetic
from hybrid.ir.rebuilding import Names


def shared(source):
    block = with_shared_arithmetic(ast.parse(source).body, Names().fresh)
    return ast.unparse(ast.Module(block, []))


def test_the_longest_repeated_part_is_computed_once():
    source = "for j in r:\n    a = f(8 * i + j + 1)\n    f(8 * i + j + 2, a)"
    assert shared(source) == "for j in r:\n    offset = 8 * i + j\n    a = f(offset + 1)\n    f(offset + 2, a)"


@pytest.mark.parametrize(
    "source",
    [
        "i = i + 1\nf(i + 1)",
        "f(i + 1)\ni, j = g()\nf(i + 1)",
        "f(i + 1)\nwhile c:\n    i = i + 1\nf(i + 1)",
        "if c:\n    f(i + 1)\nelse:\n    f(i + 1)",
        "f(g() + 1)\nf(g() + 1)",
        "f(i * 2, i * -2, i + 2)",
    ],
)
def test_values_that_may_differ_stay_apart(source):
    assert shared(source) == source
