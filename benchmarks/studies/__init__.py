"""Accuracy studies: which node makes a detector better, and at what cost. `python -m benchmarks.studies --help`."""
