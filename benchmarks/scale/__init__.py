"""The service under the load of 16,384 simulated GPUs. See docs/benchmarks/scale.md."""
