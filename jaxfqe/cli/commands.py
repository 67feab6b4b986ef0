"""`jaxfqe evaluate` and `jaxfqe compare`."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jaxfqe as fqe
from jaxfqe.cli import output, records
from jaxfqe.cli.jobs import EvaluationPlan, plan_evaluation
from jaxfqe.cli.process import show_activity
from jaxfqe.cli.targets import LOGGED, parse_named_targets


def run_evaluate(options: argparse.Namespace) -> None:
    """Bootstrap one policy, and print the result."""
    targets = {options.policy: options.policy}
    plan = plan_evaluation(options, targets)
    (job,) = plan.jobs
    policy = job.policies[options.policy]
    with show_activity("Fitting"):
        result = fqe.bootstrap(plan.key, job.model.model, job.data, policy, **plan.settings)
    record = {"policy": options.policy} | records.summarize_policy(result, job, options)
    record |= records.summarize_plan(plan, options)
    record |= _run_breakdowns(plan, targets, options)
    output.save_plot(result, options)
    output.print_record(record, output.format_estimate(record), options)


def run_compare(options: argparse.Namespace) -> None:
    """Bootstrap several policies with paired replicates, and print the comparison."""
    targets = parse_named_targets(options.policy)
    if len(targets) < 2:
        raise ValueError(
            "a comparison requires at least two policies, as in `policy=logged uniform`."
        )
    plan = plan_evaluation(options, targets)
    settings = plan.settings | {"minimize": options.minimize}
    with show_activity("Fitting"):
        # The same key gives all jobs the same resampling weights, so their replicates are paired.
        comparisons = [
            fqe.compare(plan.key, job.model.model, job.data, job.policies, **settings)
            for job in plan.jobs
        ]
    comparison = _merge_comparisons(comparisons, targets)
    record = records.summarize_comparison(comparison, plan, options)
    record |= records.summarize_plan(plan, options)
    record |= _run_breakdowns(plan, targets, options)
    output.save_plot(comparison, options)
    output.print_record(record, output.format_comparison(record), options)


def _run_breakdowns(
    plan: EvaluationPlan, targets: dict[str, str], options: argparse.Namespace
) -> records.Record:
    """Compare the policies by subgroup and by step, as far as `options` requests it."""
    settings = plan.settings | {"minimize": options.minimize}

    def run_jobs(
        function: Callable[..., dict[Any, fqe.Comparison]], *arguments: Any
    ) -> dict[Any, fqe.Comparison]:
        results = [
            function(plan.key, job.model.model, job.data, job.policies, *arguments, **settings)
            for job in plan.jobs
        ]
        return {
            label: _merge_comparisons([result[label] for result in results], targets)
            for label in results[0]
        }

    record: records.Record = {}
    if plan.subgroups is not None:
        with show_activity("Fitting the subgroups"):
            comparisons = run_jobs(fqe.compare_subgroups, plan.subgroups)
        record["by"] = options.by
        record["subgroups"] = {
            label: records.summarize_comparison(comparison, plan, options)
            for label, comparison in comparisons.items()
        }
    if options.curves:
        comparisons = run_jobs(fqe.compare_by_step)
        record["curves"] = records.summarize_curves(comparisons, options)
        output.save_curves(comparisons, options)
    return record


def _merge_comparisons(
    comparisons: Sequence[fqe.Comparison], targets: dict[str, str]
) -> fqe.Comparison:
    """Join the comparisons of all jobs, in the order of `targets`."""
    results = {name: comparison[name] for comparison in comparisons for name in comparison.names}
    # Unlike the mean logged return, the result for `LOGGED` allows for truncation.
    logged = [results[name] for name, target in targets.items() if target == LOGGED]
    return dataclasses.replace(
        comparisons[0],
        names=tuple(targets),
        results=tuple(results[name] for name in targets),
        logged=logged[0] if logged else comparisons[0].logged,
    )
