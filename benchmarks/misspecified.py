"""The coverage of default 90% intervals on logs that break the assumptions of a model.

python -m benchmarks.misspecified {auto,named,weak} [SCENARIO ...] [--datasets 300]

`auto` fits `Auto()`, and `named` the model that the docs suggest for the observations. `weak` fits
`Auto()` to fractions of each defect. A silent miss is one without a warning.
"""

from __future__ import annotations

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxfqe as fqe
from benchmarks import timing
from benchmarks.scenarios import NUM_STATES, SCENARIOS, Scenario

NUM_REPLICATES = 300
TRUTH_EPISODES = 100  # per logged one, and at least 500,000
WEAK_DEFECTS = (
    "fading-reward",
    "delayed-cost",
    "two-step-delay",
    "cumulative-cost",
    "hidden-type",
    "drift",
    "threshold",
    "interaction",
)
WEAK_STRENGTHS = (0.1, 0.25, 0.5)


class Summary(NamedTuple):
    coverage: float
    silent_miss_rate: float
    warning_rate: float
    bias: float
    median_width: float


def compute_true_value(scenario: Scenario, strength: float, rng: np.random.Generator) -> float:
    size, means = max(scenario.num_episodes, 5000), []
    for _ in range(TRUTH_EPISODES):
        columns = scenario.simulate(rng, size, scenario.target_probability, strength)
        means.append((columns["reward"] * columns["valid"]).sum(1).mean())
    return float(np.mean(means))


def measure_scenario(
    scenario: Scenario, is_auto: bool, num_datasets: int, strength: float = 1.0, seed: int = 1
) -> Summary:
    rng = np.random.default_rng(seed)
    truth = compute_true_value(scenario, strength, rng)
    probabilities = np.float32([1 - scenario.target_probability, scenario.target_probability])
    if scenario.simulate(rng, 2, None, strength)["observation"].ndim == 2:
        policy, named_model = np.tile(probabilities, (NUM_STATES, 1)), fqe.Tabular(NUM_STATES, 2)
    else:
        policy, named_model = lambda _: jnp.asarray(probabilities), fqe.Sieve()
    model, rows = fqe.Auto() if is_auto else named_model, []
    for index in range(num_datasets):
        data = fqe.Episodes.from_padded(
            **scenario.simulate(rng, scenario.num_episodes, None, strength)
        )
        result = fqe.bootstrap(
            jax.random.key(index),
            model,
            data,
            policy,
            scenario.horizon,
            num_replicates=NUM_REPLICATES,
        )
        rows.append((result.estimate, *result.interval(0.9), bool(result.warnings)))
    estimate, low, high, has_warning = np.array(rows, float).T
    is_covered = (low <= truth) & (truth <= high)
    rates = is_covered, ~is_covered & (has_warning == 0), has_warning
    return Summary(*map(np.mean, rates), estimate.mean() - truth, np.median(high - low))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("auto", "named", "weak"))
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO")
    parser.add_argument("--datasets", type=int, default=300)
    options = parser.parse_args()
    is_weak = options.mode == "weak"
    timing.print_header(
        "Scenario", "Strength", "Coverage", "Silent misses", "Warnings", "Bias", "Width"
    )
    for name in options.scenarios or (WEAK_DEFECTS if is_weak else SCENARIOS):
        for strength in WEAK_STRENGTHS if is_weak else (1.0,):
            summary = measure_scenario(
                SCENARIOS[name], options.mode != "named", options.datasets, strength
            )
            rates = (f"{rate:.3f}" for rate in summary[:3])
            timing.print_row(
                name, strength, *rates, f"{summary.bias:+.3g}", f"{summary.median_width:.3g}"
            )


if __name__ == "__main__":
    main()
