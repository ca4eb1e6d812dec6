"""Time hybrid beside other libraries: `python -m benchmarks` and `python -m benchmarks.products`."""
