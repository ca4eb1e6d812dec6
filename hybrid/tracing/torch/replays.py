"""Has `torch.compile` notice when a value that a kernel captures has changed, once the kernel is in a CUDA graph.

A compiled graph checks such values each time that it calls our operator, but a CUDA graph's replay calls nothing. So
Dynamo guards on this module's `EPOCH`, which is worked out whenever it is read, and compiles again if that has moved.
"""

from collections.abc import Callable

_checks: set[Callable[[], bool]] = set()
_changes = 0


def depend_on(is_current: Callable[[], bool]) -> None:
    _checks.add(is_current)


def __getattr__(name: str) -> str:
    """It is a string, since Dynamo would make a symbol of a number that changes."""
    global _changes
    if name != "EPOCH":
        raise AttributeError(name)
    if stale := [is_current for is_current in tuple(_checks) if not is_current()]:
        _checks.difference_update(stale)
        _changes += 1
    return str(_changes)
