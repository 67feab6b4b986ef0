"""Numerical kernels that several models share."""
