"""Benchmarks and long checks. Run each from the root of the checkout, as `python -m bench.NAME`."""
