"""FQE with one linear regression per step, on given features or on splines."""
