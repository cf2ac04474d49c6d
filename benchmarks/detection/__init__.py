"""The detector against its targets and its rivals. Run `python -m benchmarks.detection`."""
