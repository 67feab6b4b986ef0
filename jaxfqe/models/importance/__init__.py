"""Cross-checks that reweight the logged episodes by their propensities."""

from jaxfqe.models.importance.doubly_robust import DoublyRobust
from jaxfqe.models.importance.sampling import ImportanceSampling

__all__ = ["DoublyRobust", "ImportanceSampling"]
