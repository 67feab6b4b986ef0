"""FQE with a neural network."""

from jaxfqe.models.neural.model import Neural

__all__ = ["Neural"]
