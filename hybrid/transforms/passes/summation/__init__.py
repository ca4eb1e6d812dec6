"""Keeps long float sums accurate, whatever their schedule.

The error of a sum grows with its *chain*: the number of terms that are added, one after another, to one accumulator.
A planner leaves chains of any length. These passes cut them, by partial sums and by Kahan's compensated summation.
"""
