"""Makes the backward pass treat loops of a few iterations as it treats long ones."""

from hybrid.transforms.autodiff import checkpoints


def shorten_stretches(monkeypatch, bounded_too=False):
    """A stretch has two steps and a table two slots, so a lap has eight steps."""
    monkeypatch.setattr(checkpoints, "LONGEST_STRETCH", 2)
    monkeypatch.setattr(checkpoints, "MOST_SLOTS", 2)
    if bounded_too:
        monkeypatch.setattr(checkpoints, "paying_length", _in_pairs)


def _in_pairs(program, point, trips, step):
    return 2 if trips > 2 and "stretch" not in point.stmt.name else None
