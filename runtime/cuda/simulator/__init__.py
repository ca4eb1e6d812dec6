"""Runs a generated kernel's own source on the CPU, and objects to whatever would be undefined on a GPU.

Each thread runs as far as its next barrier or warp operation. Races are found from what threads touch between
barriers, so one is reported even where the order that they happen to run in gives the right answer.
"""
