"""Readers of logs and target policies, and storage of results."""

from jaxfqe.io.encoding import number_actions, number_states
from jaxfqe.io.layout import Layout
from jaxfqe.io.reading import Log, read, read_log
from jaxfqe.io.rules import apply_rules, assign_subgroups
from jaxfqe.io.sources import (
    from_d3rlpy,
    from_d4rl,
    from_flashbax,
    from_minari,
    from_rllib,
    from_rollout,
    record,
)
from jaxfqe.io.storage import load, save
from jaxfqe.io.targets import as_logged, constant_policy, read_policy, uniform_policy

__all__ = [
    "Layout",
    "Log",
    "apply_rules",
    "as_logged",
    "assign_subgroups",
    "constant_policy",
    "from_d3rlpy",
    "from_d4rl",
    "from_flashbax",
    "from_minari",
    "from_rllib",
    "from_rollout",
    "load",
    "number_actions",
    "number_states",
    "read",
    "read_log",
    "read_policy",
    "record",
    "save",
    "uniform_policy",
]
