"""What editors are told matches what runs. The packaging check runs mypy on the same program, against the wheel."""

import ast

import hybrid
from hybrid.frontends.script.intrinsics import MATH, OPERATOR_OF
from hybrid.ir.operators import OPERATORS
from tests.conftest import ROOT
from tests.support import typed_program

STUB = ast.parse((ROOT / "hybrid" / "__init__.pyi").read_text()).body
IMPORTED = {
    alias.asname: node.module
    for node in STUB
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
    if alias.asname
}
DECLARED = {node.target.id: ast.unparse(node.annotation) for node in STUB if isinstance(node, ast.AnnAssign)}


def test_the_stub_has_exactly_the_public_names():
    functions = [node.name for node in STUB if isinstance(node, ast.FunctionDef)]
    assert sorted([*IMPORTED, *DECLARED, *functions]) == sorted(hybrid.__all__)


def test_the_stub_imports_the_objects_that_run():
    homes = {name: __import__(module, fromlist=[name]) for name, module in IMPORTED.items()}
    assert [name for name, home in homes.items() if getattr(home, name) is not getattr(hybrid, name)] == []


def test_math_functions_are_declared_with_their_arity():
    declared = {name: 1 + DECLARED[name].endswith("OfTwo") for name in MATH if name in DECLARED}
    assert declared == {name: OPERATORS[OPERATOR_OF[MATH[name]]].arity for name in declared}


def test_the_annotated_kernels_are_in_the_language():
    x = hybrid.float32([[3, 0.5, 9], [4, float("nan"), 12]])
    counts, skipped = typed_program.distance_bins((x[0], x[1]), 3.0)
    assert (counts.tolist(), skipped) == ([1, 1], 1)
