"""Times eager, Inductor and mfusion side by side. Run `python -m benchmarks --help`."""
