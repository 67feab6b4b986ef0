"""Resolution of the values of `--policy` to policies."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Generator

import numpy as np

from jaxfqe import io
from jaxfqe._core.formatting import format_list, format_value
from jaxfqe._core.typing import Array, StatusCode
from jaxfqe.io.encoding import is_id_array
from jaxfqe.policies import ActionDistribution, Policy, PolicyInputs, Table, as_policy
from jaxfqe.policies.columns import Columns

LOGGED = "logged"
# The "=" after a name is not part of a comparison or of quoted text.
_NAMED_TARGET = re.compile(r"""((?:[^='"]|(?<=\w)'(?=\w))*)(?<![<>!])=(?!=)(.+)""", re.DOTALL)
_FILE_NAME = re.compile(r"""[^'"]*\.[A-Za-z]\w{0,6}""")
_RULE_SYNTAX = re.compile(r"""['"<>=()+*/%\[-]|\bif\b|^[\d.]""")


@contextlib.contextmanager
def add_path_to_errors(path: str) -> Generator[None]:
    """Prefix the message of a `ValueError` with `path`, unless it already contains it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(str(error) if path in str(error) else f"{path}: {error}") from None


def is_file(target: str) -> bool:
    # Unlike `Path.is_file`, it is false for a rule that exceeds the length of a file name.
    return target not in (LOGGED, "uniform") and os.path.isfile(os.path.expanduser(target))


def is_rule(target: str, log: io.Log) -> bool:
    """Return whether `target` is an expression, rather than a keyword, a file or columns."""
    if is_file(target) or target.startswith("always:") or _FILE_NAME.fullmatch(target):
        return False
    if table := log.provenance.table if log.provenance else None:
        # Names match regardless of punctuation, so "-x / 4" would select a column "x_4".
        patterns = [pattern.strip() for pattern in target.split(",")]
        names = {name.casefold() for name in table.names}
        is_pattern = re.compile(r"\w*\*\w*").fullmatch
        if target.casefold() in names or all(
            pattern.casefold() in names or (is_pattern(pattern) and table.match_names(pattern))
            for pattern in patterns
        ):
            return False
    return bool(_RULE_SYNTAX.search(target))


def parse_named_targets(arguments: list[str]) -> dict[str, str]:
    """Parse arguments of the form [NAME=]TARGET as a mapping from name to target."""
    targets: dict[str, str] = {}
    for argument in arguments:
        match = None if is_file(argument) else _NAMED_TARGET.fullmatch(argument)
        name, target = match.groups() if match else (argument, argument)
        if name in targets:
            raise ValueError(f"two policies are named {format_value(name)}. Use NAME=POLICY.")
        targets[name] = target
    return targets


def resolve_target(target: str, log: io.Log, encoding: str | None) -> Policy:
    """Return the policy that `target` specifies, which must not be `LOGGED` or a rule."""
    if target == "uniform":
        return io.uniform_policy(log.episodes)
    if is_file(target):
        roles = log.provenance.roles if log.provenance else {}
        columns = {role: roles.get(role) or None for role in ("observation", "action")}
        with add_path_to_errors(target):
            probabilities = io.read_policy(target, log.episodes, encoding=encoding, **columns)
        return as_policy(probabilities)
    if target.startswith("always:"):
        return io.constant_policy(log.episodes, target.removeprefix("always:"))
    table = log.provenance.table if log.provenance else None
    if table and any(map(table.match_names, [target, *target.split(",")])):
        return log.policy(target)
    if _FILE_NAME.fullmatch(target):
        raise ValueError(f"`policy` is {format_value(target)}, but there is no such file.")
    hint = f" (its columns are {format_list(table.names, max_length=30)})" if table else ""
    raise ValueError(
        f"`policy` is {format_value(target)}, but must be 'logged', 'uniform', 'always:ACTION', a "
        f"file, a rule, or columns of the log{hint}."
    )


def unify_action_spaces(
    policies: dict[str, Policy], logged_action: Array
) -> tuple[dict[str, Policy], int]:
    """Pad `policies` to a common number of actions, and return it; 0 for continuous actions."""
    if not is_id_array(logged_action):
        return policies, 0
    logged_count = int(logged_action.max()) + 1
    counts = {name: _count_actions(policy, logged_count) for name, policy in policies.items()}
    num_actions = max([logged_count, *counts.values()])
    padded_policies = {
        name: policy if counts[name] == num_actions else _PaddedPolicy(policy, num_actions)
        for name, policy in policies.items()
    }
    return padded_policies, num_actions


def _count_actions(policy: Policy, default: int) -> int:
    if isinstance(policy, Table):
        return policy.probabilities.shape[1]
    return policy.num_actions if isinstance(policy, Columns) else default


@dataclasses.dataclass(frozen=True)
class _PaddedPolicy(Policy):
    """A policy with additional actions of probability 0."""

    policy: Policy
    num_actions: int

    def choose(self, inputs: PolicyInputs) -> tuple[ActionDistribution, StatusCode]:
        distribution, status = self.policy.choose(inputs)
        if distribution.action is not None:
            return distribution, status
        padding = self.num_actions - distribution.probability.shape[1]
        return ActionDistribution(np.pad(distribution.probability, ((0, 0), (0, padding)))), status

    def select(self, rows: Array) -> Policy:
        return dataclasses.replace(self, policy=self.policy.select(rows))
