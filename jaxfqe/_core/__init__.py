"""Infrastructure that knows nothing of FQE: types, arrays, compilation, devices and validation."""
