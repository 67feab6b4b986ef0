"""Target policies: tables, functions, samplers, and wrappers for other libraries."""

from jaxfqe.policies.base import (
    ActionDistribution,
    Policy,
    PolicyInputs,
    build_action_distribution,
    map_rows,
)
from jaxfqe.policies.continuous import Deterministic, Sampler
from jaxfqe.policies.convert import PolicyLike, as_policy
from jaxfqe.policies.functions import Function
from jaxfqe.policies.host import Host
from jaxfqe.policies.tables import ActionTable, Table
from jaxfqe.policies.time_varying import TimeVarying

__all__ = [
    "ActionDistribution",
    "ActionTable",
    "Deterministic",
    "Function",
    "Host",
    "Policy",
    "PolicyInputs",
    "PolicyLike",
    "Sampler",
    "Table",
    "TimeVarying",
    "as_policy",
    "build_action_distribution",
    "map_rows",
]
