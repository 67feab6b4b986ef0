"""Results as records of plain values, from which the JSON and the text are formatted."""

from __future__ import annotations

import argparse
from collections.abc import Hashable
from typing import Any

from jaxfqe import Bootstrap, Comparison
from jaxfqe.cli.jobs import EvaluationPlan, Job

type Record = dict[str, Any]


def summarize_result(result: Bootstrap, options: argparse.Namespace) -> Record:
    return {
        "estimate": float(result.estimate),
        "interval": [float(limit) for limit in result.interval(options.level, options.method)],
        "standard_error": float(result.standard_error),
    }


def summarize_policy(result: Bootstrap, job: Job, options: argparse.Namespace) -> Record:
    """Return a policy's value with its model, the reasons for that model, and its checks."""
    checks = {
        name: {"bias": float(bias), "z_score": float(z_score), "failed": bool(failed)}
        for name, (bias, z_score, failed) in result.checks.items()
    }
    return summarize_result(result, options) | {
        "model": job.model.describe(result.selection),
        "model_reasons": result.selection.reasons,
        "checks": checks,
        "warnings": result.warnings,
    }


def summarize_comparison(
    comparison: Comparison, plan: EvaluationPlan, options: argparse.Namespace
) -> Record:
    """Return each policy's value, and its difference from and ratio to the first policy."""
    jobs = {name: job for job in plan.jobs for name in job.policies}
    baseline, *others = comparison.names
    policies: dict[Hashable, Record] = {
        name: summarize_policy(comparison[name], jobs[name], options)
        | {"probability_best": float(probability)}
        for name, probability in zip(comparison.names, comparison.probability_best, strict=True)
    }
    differences = {name: comparison.difference(name, baseline) for name in others}
    has_ratios = policies[baseline]["interval"][0] > 0
    first_policy = policies[next(iter(plan.jobs[0].policies))]
    return {
        "policies": policies,
        "baseline": baseline,
        "differences": {
            name: summarize_result(difference, options)
            | {"allows_for_selection": _allows_for_selection(difference)}
            for name, difference in differences.items()
        },
        "ratios": {
            name: summarize_result(comparison.ratio(name, baseline), options)
            for name in (others if has_ratios else [])
        },
        "best": comparison.best(),
        "minimize": comparison.minimize,
        "num_episodes": int(comparison.results[0].num_episodes),
        "model": first_policy["model"],
        "model_reasons": first_policy["model_reasons"],
        "warnings": comparison.warnings,
    }


def _allows_for_selection(difference: Bootstrap) -> bool:
    return difference.upper_tail_scale is not None or difference.lower_tail_scale is not None


def summarize_curves(comparisons: dict[int, Comparison], options: argparse.Namespace) -> Record:
    """Return each policy's cumulative value at each number of steps."""
    return {
        str(name): [
            {"steps": step_count} | summarize_result(comparison[name], options)
            for step_count, comparison in comparisons.items()
        ]
        for name in next(iter(comparisons.values())).names
    }


def summarize_plan(plan: EvaluationPlan, options: argparse.Namespace) -> Record:
    """Return the settings and the size of the log."""
    data = plan.jobs[0].data
    return {
        "level": options.level,
        "method": options.method,
        "num_episodes": data.num_episodes,
        "num_transitions": data.num_transitions,
        "num_replicates": options.num_replicates,
        "horizon": plan.settings["horizon"],
        "discount": plan.settings["discount"],
        "notes": plan.notes,
    }
