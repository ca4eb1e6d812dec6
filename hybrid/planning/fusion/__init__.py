"""Brings the nests of a program together, so that the tensors between them become scalars, rows or tiles."""
