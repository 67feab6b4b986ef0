"""The tests and benchmarks for a GPU host, as one command: `python -m benchmarks.gpu`."""
