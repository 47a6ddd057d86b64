"""Measurements of speed, memory and coverage. Run each as `python -m benchmarks.NAME`."""
