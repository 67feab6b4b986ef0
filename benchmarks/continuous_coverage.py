"""Measure the coverage of default 90% intervals on problems with continuous states."""

from __future__ import annotations

import argparse
import dataclasses

import jax

import jaxfqe as fqe
from jaxfqe import envs, features

COLUMNS = ["problem", "model", "num_episodes", "coverage", "coverage_se", "relative_width"]
COLUMNS += ["warned", "silent_miss", "truth", "bias", "rmse"]


def build_mountain_car() -> fqe.Problem:
    env = envs.MountainCar()
    models = {"radial basis": fqe.Linear(features.RadialBasis())}
    return fqe.Problem(env, {"0.3": env.policy(0.3)}, {"0.1": env.policy(0.1)}, [100], models)


def build_spline() -> fqe.Problem:
    env = envs.SplineMDP()
    policies = {"a": env.policy("a")}, {"b": env.policy("b")}
    return fqe.Problem(env, *policies, [20], {"sieve": fqe.Sieve()}, truth=env.value)


def build_linear_quadratic() -> fqe.Problem:
    env = envs.LinearQuadratic()
    gain = env.optimal_gain()
    return fqe.Problem(
        env,
        {"noise": env.gaussian_policy(jax.random.key(1), 0 * gain, action_noise=1.0)},
        {"optimal": env.policy(gain)},
        [20],
        {"quadratic": fqe.Linear(features.Polynomial(2))},
        truth=lambda _, horizon: env.value(gain, horizon=horizon),
    )


def use_neural_model(problem: fqe.Problem, **options: str) -> fqe.Problem:
    return dataclasses.replace(problem, models={"neural": fqe.Neural(**options)})


def build_auto_mountain_car() -> fqe.Problem:
    return dataclasses.replace(build_mountain_car(), models={"auto": fqe.Auto()})


# The builder of each problem, and the number of episodes in a dataset.
PROBLEMS = {
    "car": (build_mountain_car, 100),
    "auto-car": (build_auto_mountain_car, 100),
    "auto-car-1000": (build_auto_mountain_car, 1000),
    "auto-car-5000": (build_auto_mountain_car, 5000),
    "spline": (build_spline, 500),
    "lq": (build_linear_quadratic, 200),
    "neural-car": (lambda: use_neural_model(build_mountain_car()), 100),
    "neural-lq": (lambda: use_neural_model(build_linear_quadratic()), 200),
    "network-lq": (lambda: use_neural_model(build_linear_quadratic(), refit="network"), 200),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--datasets", type=int, default=300)
    parser.add_argument("--replicates", type=int, default=200)
    arguments = parser.parse_args()
    for name in arguments.problems:
        build_problem, num_episodes = PROBLEMS[name]
        result = fqe.sweep(
            jax.random.key(3),
            {name: build_problem()},
            num_episodes,
            num_datasets=arguments.datasets,
            num_replicates=arguments.replicates,
        )
        print(result.to_frame()[COLUMNS].to_string(index=False, float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
