"""FQE with any regressor that has scikit-learn's interface."""

from jaxfqe.models.regressor.model import Regressor

__all__ = ["Regressor"]
