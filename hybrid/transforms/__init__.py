"""IR to IR, and trusted: the passes, the self-checking rewrites, and differentiation."""
