"""The leverages x' G^-1 x above which a prediction has low support, or none.

A prediction is as precise as a mean of 1 / leverage transitions. For one-hot features that is
their count.
"""

from __future__ import annotations

from jaxfqe.models.diagnostics import MIN_TRANSITION_COUNT

# The margins keep rounding from changing the class of exactly `MIN_TRANSITION_COUNT` transitions.
POOLED_LOW_SUPPORT_LEVERAGE = 1.01 / MIN_TRANSITION_COUNT
PER_STEP_LOW_SUPPORT_LEVERAGE = 1.001 / MIN_TRANSITION_COUNT

POOLED_UNSUPPORTED_LEVERAGE = 1.5  # a single transition gives 1
# A step has at most one row per episode, so even the behavior policy's next states often lie
# just outside the range of those rows.
PER_STEP_UNSUPPORTED_LEVERAGE = 10.0
