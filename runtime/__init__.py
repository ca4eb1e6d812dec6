"""Source to running code: compilation, threads and buffers."""
