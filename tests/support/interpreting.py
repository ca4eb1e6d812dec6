"""Runs an operator's kernel on the IR interpreter, which takes a tenth of the time that compiling it does."""

from contextlib import contextmanager

from hybrid import Tensor
from hybrid.dispatch.call import Interceptor


class Interpreter(Interceptor):
    def __init__(self):
        super().__init__()
        self.calls = []

    def call(self, call):
        self.calls.append(call)
        with self.outside():
            return call.interpret()


@contextmanager
def interpreting():
    """Gives the list of the calls that are made."""
    with (interpreter := Interpreter()):
        yield interpreter.calls


def interpreted(function, *args, **kwargs):
    """Calls a function that must make one kernel call, or none if it gives a view."""
    with interpreting() as calls:
        result = function(*args, **kwargs)
    assert len(calls) == (getattr(result, "base", None) is None or not isinstance(result, Tensor))
    return result
