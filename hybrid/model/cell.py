"""The unit that models are built from."""

from typing import Any


class Cell:
    """Subclass it and write `construct`. Calling the cell runs that eagerly."""

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define construct()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.construct(*args, **kwargs)
