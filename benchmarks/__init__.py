"""Measurements and rival methods. Run one with `python -m benchmarks.NAME`."""
