"""Benchmarks and measurements. Each runs from the checkout as `python -m bench...`."""
