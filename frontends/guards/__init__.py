"""What a translation or a trace depends on apart from its arguments, and whether that has changed."""
