"""The tables of rows."""
