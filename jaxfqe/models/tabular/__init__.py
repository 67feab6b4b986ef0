"""FQE with one value for each state and action."""

from jaxfqe.models.tabular.bounds import Bounds
from jaxfqe.models.tabular.model import Tabular
from jaxfqe.models.tabular.q import TabularQ

__all__ = ["Bounds", "Tabular", "TabularQ"]
