"""Conversion of the command-line options to the arguments of `bootstrap` and `compare`."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

import jax
import numpy as np

import jaxfqe as fqe
from jaxfqe import io
from jaxfqe._core.formatting import format_count, format_value
from jaxfqe._core.typing import PRNGKey
from jaxfqe.cli import encoding, targets
from jaxfqe.cli.arguments import get_layout_options
from jaxfqe.cli.models import DescribedModel, ModelOptions, build_model
from jaxfqe.cli.process import show_activity
from jaxfqe.episodes import Episodes
from jaxfqe.io.assembly import Notes, append_note
from jaxfqe.io.encoding import is_id_array
from jaxfqe.policies import Policy


@dataclasses.dataclass(frozen=True)
class Job:
    """Policies that share a model and an encoding of the actions."""

    data: Episodes
    policies: dict[Any, Policy]  # by name; `compare` requires a mapping with any hashable key
    model: DescribedModel


@dataclasses.dataclass(frozen=True)
class EvaluationPlan:
    """The jobs of one command. The behavior policy has its own job."""

    jobs: list[Job]
    key: PRNGKey
    settings: dict[str, Any]  # the other keyword arguments of `bootstrap` and `compare`
    notes: Notes
    subgroups: np.ndarray | None = None  # the label of each episode


def plan_evaluation(options: argparse.Namespace, named_targets: dict[str, str]) -> EvaluationPlan:
    """Read the log and the policies in `named_targets`, and build their models."""
    model_options = ModelOptions(options.model, options.features, options.per_step)
    layout = get_layout_options(options)
    with targets.add_path_to_errors(options.log), show_activity(f"Reading {options.log}"):
        log = io.read_log(options.log, **layout)
    logged_names = [name for name, target in named_targets.items() if target == targets.LOGGED]
    new_targets = {
        name: target for name, target in named_targets.items() if name not in logged_names
    }
    has_policy_file = any(map(targets.is_file, new_targets.values()))
    data = _encode_log(log, model_options, has_policy_file)
    log = dataclasses.replace(log, episodes=data)
    horizon, horizon_notes = _select_horizon(log, options)

    def build_job(data: Episodes, policies: dict[str, Policy], estimator_name: str) -> Job:
        if model_options.model == "tabular" and not is_id_array(data.observation):
            raise ValueError(
                "`model` is tabular, but a rule reads an earlier measurement. Omit it."
            )
        policies, num_actions = targets.unify_action_spaces(policies, data.action)
        return Job(data, policies, build_model(data, num_actions, model_options, estimator_name))

    rules = {name: target for name, target in new_targets.items() if targets.is_rule(target, log)}
    policies = {
        name: targets.resolve_target(target, log, layout["encoding"])
        for name, target in new_targets.items()
        if name not in rules
    }
    rule_data, rule_policies = io.apply_rules(log, rules) if rules else (data, {})
    groups = [(data, policies), (rule_data, rule_policies)]
    if rule_data.labels.notes == data.labels.notes:  # no rule has extended the observations
        groups = [(data, policies | rule_policies)]
    jobs = [build_job(*group, options.estimator) for group in groups if group[1]]
    if logged_names:
        merged_data, policy = io.as_logged(data)
        policies = dict.fromkeys(logged_names, policy)
        if model_options.is_automatic and _has_complete_returns(data, horizon):
            model = DescribedModel(fqe.LoggedReturn(), "the mean of the logged returns")
            jobs.append(Job(merged_data, policies, model))
        else:
            jobs.append(build_job(merged_data, policies, "fqe"))
    settings = {"horizon": horizon, "discount": options.discount}
    settings["num_replicates"] = options.num_replicates
    if options.cluster:
        settings["resampling"] = fqe.ByCluster(log.per_episode(options.cluster))
    notes = (*rule_data.labels.notes, *horizon_notes)
    subgroups = io.assign_subgroups(log, options.by) if options.by else None
    return EvaluationPlan(jobs, jax.random.key(options.seed), settings, notes, subgroups)


def _encode_log(log: io.Log, options: ModelOptions, has_policy_file: bool) -> Episodes:
    """Encode discrete states and actions as compact ids, and measurements as floats."""
    data = encoding.encode_actions(log.episodes)
    if options.model == "tabular":
        if not is_id_array(data.action):
            raise ValueError("`model` is tabular, but the actions are continuous. Omit `model`.")
        return encoding.encode_states(data, allow_sparse_ids=True)
    if options.is_automatic and is_id_array(data.action):
        names = log.provenance.roles["observation"] if log.provenance else []
        if not has_policy_file and len(names) == 1 and encoding.is_measurement(data, names[0]):
            note = "is read as a measurement. For labels, pass `model=tabular`."
            data = append_note(data, f"{format_value(names[0])} {note}")
        elif has_policy_file or encoding.has_discrete_states(data):
            return encoding.encode_states(data, allow_sparse_ids=False)
    is_discrete = has_policy_file or options.features or data.labels.states is not None
    return data if is_discrete else encoding.encode_measurements(data)


def _has_complete_returns(data: Episodes, horizon: int | None) -> bool:
    """Return whether every episode is logged from its start to its termination or `horizon`."""
    is_complete = data.terminated[data.last] | (data.length >= (horizon or np.inf))
    return bool((is_complete & data.from_start).all())


def _select_horizon(log: io.Log, options: argparse.Namespace) -> tuple[int | None, Notes]:
    """Use the time limit if most episodes reach it, as their undiscounted value is unidentified."""
    data, time_limit = log.episodes, log.provenance.time_limit if log.provenance else None
    if options.horizon or options.discount < 1:
        return options.horizon, ()
    if time_limit and 2 * np.count_nonzero(data.terminated) < data.num_episodes:
        return time_limit, ("Most episodes reached the time limit, so it is used as `horizon`.",)
    if not data.terminated.any():
        raise ValueError(
            "every episode was truncated, so the sum of rewards until termination is unknown. Pass "
            f"`horizon` (the longest episode has {format_count(data.length.max(), 'step')}) or a "
            "`discount` below 1. If the episodes did terminate, pass `ends=terminated`."
        )
    return None, ()
