"""What a traced function depends on apart from its arguments, and whether that has changed."""
