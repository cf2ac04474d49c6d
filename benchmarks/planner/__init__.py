"""Measurements of the planner. docs/benchmarks/planner.md has the commands and results."""
