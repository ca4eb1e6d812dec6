"""What a release promises: its public names, and the files that it has written. Stored nodes are in test_stored.py."""

import graphlib
import pickle
from difflib import unified_diff

import grimp
import numpy as np
import pytest

import hybrid
from hybrid import Parameter, Tensor
from tests.conftest import ROOT

WEIGHTS = ROOT / "tests" / "stored" / "weights_format_1.pickle"


def test_the_public_names_are_those_listed():
    for extra in ("torch", "jax"):
        pytest.importorskip(extra)
    from tests.support.public_names import INTERNAL, LISTING, listed

    lister = listed()
    changes = "\n".join(unified_diff(LISTING.read_text().splitlines(), lister.text().splitlines(), n=0, lineterm=""))
    assert not changes, f"A listed name must stay as it is. To list a new one, run `python3 dev.py names`.\n{changes}"
    assert lister.hidden == {(kind, name) for kind, names in INTERNAL.items() for name in names.split()}


def test_weights_of_format_1_still_open(gpu):
    stored = pickle.loads(WEIGHTS.read_bytes())
    plain, weight, on_gpu = stored["plain"], stored["weight"], stored["on_gpu"]
    assert (type(plain), plain.dtype, plain.tolist()) == (Tensor, np.dtype(hybrid.bfloat16), [1.5, -2])
    assert (type(weight), weight.name, weight.requires_grad) == (Parameter, "dense.weight", False)
    assert (on_gpu.device, on_gpu.tolist()) == ("cuda:0", [3, 4])
    cell = hybrid.Cell()
    cell.w = weight
    assert cell.w.set_data(cell.w + 1).tolist() == [[1, 2], [3, 4]]


def test_every_name_exists_without_the_extras(run_python):
    program = """
        import sys
        sys.modules["torch"] = sys.modules["jax"] = None
        from hybrid import *

        for convert in (to_torch, to_jax):
            try:
                convert(kernel("def f(x): return x[0]"))
            except HybridError as error:
                print(error.problem.split()[2], end=" ")
    """
    assert run_python(program).split() == ["torch,", "jax,"]


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("hybrid", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) > 100  # which raises CycleError
