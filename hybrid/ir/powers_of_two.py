"""Rounds widths, tiles and periods to powers of two."""


def power_of_two_above(least: int) -> int:
    return 1 << (least - 1).bit_length()


def power_of_two_below(most: float) -> int:
    return 1 << max(int(most).bit_length() - 1, 0)
