"""Closed-form bounds and asymptotic theory, which depend on particular models."""
