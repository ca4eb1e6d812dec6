"""`Kernel`: a function, its compiled variants, and the calls that choose among them."""
