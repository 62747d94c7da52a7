"""Run from the repository root, as `python -m benchmarks.NAME`. docs/performance.md has the results."""
