"""Measure the coverage of default 90% intervals on cohorts with censoring and missing covariates.

Treatment and censoring depend only on the logged values, so the policies' values are identified.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from scipy.special import expit

import jaxfqe as fqe

NUM_VISITS = 4
MISSING_RATE = 0.1
NUM_TRUTH_SUBJECTS = 2_000_000

type Rule = Callable[[np.ndarray], np.ndarray]  # from the logged severity, NaN if it is missing

RULES: dict[str, Rule] = {
    "always": lambda severity: np.ones(len(severity), int),
    "if_severe": lambda severity: (severity > 0).astype(int),
}


def simulate_cohort(
    rng: np.random.Generator, num_subjects: int, rule: Rule | None = None
) -> pd.DataFrame:
    """Simulate the visits of an observational study, or of `rule` without censoring."""
    age, severity = rng.normal(60, 10, num_subjects), rng.normal(size=num_subjects)
    logged_age = np.where(rng.random(num_subjects) < MISSING_RATE, np.nan, age.round())
    is_followed, visits = np.ones(num_subjects, bool), []
    for visit in range(NUM_VISITS):
        logged = np.where(rng.random(num_subjects) < MISSING_RATE, np.nan, severity.round(2))
        known = np.nan_to_num(logged)
        if rule is None:
            treatment = (rng.random(num_subjects) < expit(0.3 + 0.7 * known)).astype(int)
            is_censored = rng.random(num_subjects) < expit(-2.3 + 0.8 * known)
        else:
            treatment, is_censored = rule(logged), np.zeros(num_subjects, bool)
        outcome = 5 - severity - 0.03 * (age - 60) + treatment * (0.6 * severity - 0.3)
        outcome += rng.normal(size=num_subjects)
        columns = {
            "id": np.arange(num_subjects),
            "visit": visit,
            "age": logged_age,
            "severity": logged,
            "treatment": treatment,
            "outcome": np.where(is_censored, np.nan, outcome),
            "censored": is_censored.astype(int),
        }
        visits.append(pd.DataFrame(columns)[is_followed])
        is_followed &= ~is_censored
        severity = 0.7 * severity - 0.4 * treatment + rng.normal(0.2, 0.6, num_subjects)
    return pd.concat(visits)


def compute_true_values() -> dict[str, float]:
    """Return the value of each rule and their difference, from common random numbers."""
    values = {
        name: simulate_cohort(np.random.default_rng(0), NUM_TRUTH_SUBJECTS, rule).outcome.sum()
        / NUM_TRUTH_SUBJECTS
        for name, rule in RULES.items()
    }
    return values | {"difference": values["if_severe"] - values["always"]}


def estimate_values(
    path: Path, seed: int, num_subjects: int, num_replicates: int
) -> dict[str, fqe.Bootstrap]:
    """Write one cohort to `path`, read it back, and compare the rules."""
    cohort = simulate_cohort(np.random.default_rng([1, seed]), num_subjects)
    targets = {name: rule(cohort.severity.to_numpy()) for name, rule in RULES.items()}
    cohort.assign(**targets).to_csv(path, index=False)
    log = fqe.io.read_log(path, observation=["age", "severity"])
    policies = {name: log.policy(name) for name in RULES}
    comparison = fqe.compare(
        jax.random.key(seed), fqe.Auto(), log.episodes, policies, num_replicates=num_replicates
    )
    results = dict(zip(comparison.names, comparison.results, strict=True))
    return results | {"difference": comparison.difference("if_severe", "always")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--subjects", type=int, default=500)
    parser.add_argument("--replicates", type=int, default=300)
    arguments = parser.parse_args()
    truth, records = compute_true_values(), []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "cohort.csv"
        for seed in range(arguments.datasets):
            results = estimate_values(path, seed, arguments.subjects, arguments.replicates)
            for name, result in results.items():
                low, high = map(float, result.interval())
                error = float(result.estimate) - truth[name]
                records.append((name, truth[name], low <= truth[name] <= high, error, high - low))
    frame = pd.DataFrame(records, columns=["value", "truth", "coverage", "bias", "width"])
    print(frame.groupby("value", sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
