"""Runs a hybrid function as plain Python, as IR and as compiled code, and requires one outcome."""

import copy

import numpy as np

import hybrid
from hybrid.dispatch.call import Interceptor
from hybrid.dispatch.completion import completing
from hybrid.dispatch.kernel import bind
from hybrid.dispatch.trees import leaves_of
from hybrid.ir.verifier import verify

FAULTS = (ArithmeticError, AssertionError, IndexError, TypeError, UnboundLocalError, ValueError)


def translation_of(kernel, *args):
    """As for a real call: a scalar argument is a run-time value unless the frontend asks for it."""
    translation = completing(bind(kernel, args), lambda call: call.operation.translate(call.leaves, in_place=True))
    verify(translation.program)
    return translation


class _OnTheIr(Interceptor):
    def call(self, call):
        verify((translation := call.operation.translate(call.leaves, in_place=True)).program)
        return call.interpret(translation)


def run_ir(kernel, *args):
    with _OnTheIr():
        return kernel(*args)


def _outcome(run, args):
    """What was returned and what the arguments hold afterwards, or the type of the fault."""
    args = copy.deepcopy(args)
    try:
        return run(*args), [leaf for leaf in leaves_of(args) if isinstance(leaf, np.ndarray)]
    except hybrid.HybridError:
        raise
    except FAULTS as fault:
        return type(fault)


def in_dtype_of(found, number):
    """A kernel has one dtype for a result that is a Python number on some paths. Only a float may be rounded to it."""
    typed = np.asarray(found).dtype.type(number)
    assert typed.item() == number or (isinstance(number, float) and "float" in typed.dtype.name)
    return typed


def assert_same(found, wanted, rtol=0.0):
    if isinstance(wanted, tuple | list):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair, rtol)
    elif wanted is None or isinstance(wanted, type) or isinstance(found, type):
        assert found is wanted
    else:
        if type(wanted) in (bool, int, float) and type(found) is not type(wanted):
            wanted = in_dtype_of(found, wanted)
        found, wanted = np.asarray(found), np.asarray(wanted)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if "float" in found.dtype.name:
            np.testing.assert_allclose(found.astype("float64"), wanted.astype("float64"), rtol=rtol)
        else:
            np.testing.assert_array_equal(found, wanted)


def agreed(function, *args, strict=False, compiled=False, rtol=0.0):
    """The result, or the type of the fault, on which every way of running the function agrees."""
    kernel = function if isinstance(function, hybrid.Kernel) else hybrid.kernel(function, strict=strict)
    plain = _outcome(kernel.interpret, args)
    assert_same(_outcome(lambda *copies: run_ir(kernel, *copies), args), plain, rtol)
    if compiled:
        assert_same(_outcome(kernel, args), plain, rtol)
    return plain if isinstance(plain, type) else plain[0]


def function_text(body, parameters="x", before=""):
    """A function's source, from a body in which ` ;; ` ends a line and each leading `>` indents it."""
    lines = [line.strip() for line in body.split(";;")]
    indented = ["    " * (1 + len(line) - len(line.lstrip(">"))) + line.lstrip("> ") for line in lines]
    return f"{before}\ndef f({parameters}):\n" + "\n".join(indented) + "\n"
