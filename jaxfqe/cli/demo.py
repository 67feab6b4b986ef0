"""`jaxfqe demo`: a bootstrap on simulated data, compared with the exact value."""

from __future__ import annotations

import argparse
import time
from typing import Any

import jax

import jaxfqe as fqe
from jaxfqe import envs
from jaxfqe._core.formatting import make_number_formatter
from jaxfqe.cli import output, records
from jaxfqe.cli.jobs import EvaluationPlan, Job
from jaxfqe.cli.models import DescribedModel
from jaxfqe.cli.process import show_activity
from jaxfqe.policies import as_policy

_HORIZON = 100
_EPSILON = 0.1
_NOTE = f"Simulated in a stochastic cliff walk, with {_EPSILON:.0%} uniformly random actions."


def run_demo(options: argparse.Namespace) -> None:
    """Simulate a log, bootstrap the optimal policy, and print the result and the exact value."""
    cliff = envs.cliff()
    optimal_q = envs.optimal_q(cliff, _HORIZON)
    target, behavior = envs.epsilon_greedy(optimal_q), envs.epsilon_greedy(optimal_q, _EPSILON)
    data_key, bootstrap_key = jax.random.split(jax.random.key(options.seed))

    start_time = time.perf_counter()
    with show_activity("Simulating"):
        data = envs.rollout(data_key, cliff, behavior, options.episodes, _HORIZON)
    rollout_seconds = time.perf_counter() - start_time
    model = fqe.Tabular(cliff.num_states, cliff.num_actions)
    settings: dict[str, Any] = {
        "horizon": _HORIZON,
        "discount": 1.0,
        "num_replicates": options.num_replicates,
    }
    with show_activity("Fitting"):
        result = fqe.bootstrap(bootstrap_key, model, data, target, **settings)
    job = Job(data, {"optimal": as_policy(target)}, DescribedModel(model, "tabular"))
    record = records.summarize_policy(result, job, options)
    bootstrap_seconds = time.perf_counter() - start_time - rollout_seconds

    exact_value = envs.exact_value(cliff, target, _HORIZON)
    record |= {"policy": "optimal", "exact_value": exact_value, "seconds": bootstrap_seconds}
    record |= records.summarize_plan(
        EvaluationPlan([job], bootstrap_key, settings, (_NOTE,)), options
    )
    low, high = record["interval"]
    exact_text = make_number_formatter(exact_value, high - low)(exact_value)
    relation = "inside" if low <= exact_value <= high else "outside"
    times = f"{rollout_seconds:.2f} s to simulate and {bootstrap_seconds:.2f} s to bootstrap"
    lines = [
        *output.format_estimate(record),
        output.format_field("Exact value", f"{exact_text}, {relation} the interval"),
        output.format_field("Time", f"{times}, with compilation"),
    ]
    output.save_plot(result, options)
    output.print_record(record, lines, options)
