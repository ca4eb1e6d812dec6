"""The traces of a function, kept under guards."""
