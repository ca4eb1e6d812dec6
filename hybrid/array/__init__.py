"""`Tensor`, its views, and the tracer that stands in for one."""
