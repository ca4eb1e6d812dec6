"""What `explain` shows: a compiled program put into words, as text and as HTML."""
