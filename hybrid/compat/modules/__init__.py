"""`lower` and `build`, and the modules and arrays that they work with."""
