"""Q-functions that are linear in features. The Q-functions and their parts are stored in files."""

from jaxfqe.models.linear.model import Linear
from jaxfqe.models.linear.per_step.encoding import PerStepQ
from jaxfqe.models.linear.per_step.features import FeatureEncoding
from jaxfqe.models.linear.per_step.regression import StepFit
from jaxfqe.models.linear.pooled import LinearEstimator, LinearQ, build_linear_estimator
from jaxfqe.models.linear.sieve import Sieve, SieveEncoding
from jaxfqe.models.linear.streamed import Streamed

__all__ = [
    "FeatureEncoding",
    "Linear",
    "LinearEstimator",
    "LinearQ",
    "PerStepQ",
    "Sieve",
    "SieveEncoding",
    "StepFit",
    "Streamed",
    "build_linear_estimator",
]
