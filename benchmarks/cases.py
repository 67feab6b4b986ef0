"""Each feature as a call of jaxfqe, with a baseline in NumPy, SciPy or pandas."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats

import jaxfqe as fqe
from benchmarks import baselines
from benchmarks.workloads import Workload, build_cliff, build_linear, build_random_mdp


class Case(NamedTuple):
    run_eager: Callable[[], object]
    run_baseline: Callable[[], object]
    run_jitted: Callable[[], object] | None = None
    num_baseline_calls: int = 1  # that do the work of one call of jaxfqe
    flops: float = 0.0
    num_bytes: float = 0.0


def build_case(
    workload: Workload,
    run: Callable[[fqe.Episodes], object],
    run_baseline: Callable[[], object],
    **fields: Any,
) -> Case:
    data, jitted = jax.device_put(workload.build_episodes()), jax.jit(run)
    return Case(
        lambda: run(workload.build_episodes()), run_baseline, lambda: jitted(data), **fields
    )


def build_bootstrap_case(workload: Workload, **options: Any) -> Case:
    return build_case(
        workload,
        lambda data: workload.bootstrap(data, **options).interval(),
        lambda: workload.bootstrap_numpy(workload.num_replicates),
        flops=workload.flops,
    )


def build_evaluate_case(workload: Workload) -> Case:
    """jaxfqe also computes influences and diagnostics, which the baseline does not."""

    def run(data: fqe.Episodes) -> fqe.Fit:
        fit = fqe.evaluate(workload.model, data, workload.policy, workload.horizon)
        return dataclasses.replace(fit, q=None)

    return build_case(workload, run, lambda: workload.fit_numpy(np.ones(workload.num_episodes)))


def build_compare_case(workload: Workload, num_policies: int = 5) -> Case:
    policies = {shift: np.roll(workload.policy, shift, 0) for shift in range(num_policies)}
    options = {"num_replicates": workload.num_replicates, "progress": False}

    def run(data: fqe.Episodes) -> object:
        arguments = workload.model, data, policies, workload.horizon
        return fqe.compare(jax.random.key(0), *arguments, **options).simultaneous_intervals()

    run_baseline = partial(workload.bootstrap_numpy, workload.num_replicates)
    return build_case(workload, run, run_baseline, num_baseline_calls=num_policies)


def build_per_step_case(workload: Workload) -> Case:
    model = dataclasses.replace(workload.model, per_step=True)
    task = SimpleNamespace(**workload.log), workload.policy, workload.horizon

    def bootstrap_numpy(num_replicates: int) -> np.ndarray:
        return baselines.bootstrap_per_step(np.random.default_rng(0), *task, num_replicates)

    return build_bootstrap_case(
        dataclasses.replace(workload, model=model, bootstrap_numpy=bootstrap_numpy)
    )


def add_uniform_propensities(workload: Workload) -> Workload:
    propensity = np.full(len(workload.log["reward"]), 1 / workload.policy.shape[1])
    return dataclasses.replace(workload, log=workload.log | {"propensity": propensity})


def build_importance_sampling_case(workload: Workload) -> Case:
    workload = add_uniform_propensities(workload)
    log = workload.log

    def bootstrap_numpy(num_replicates: int) -> np.ndarray:
        step_ratio = workload.policy[log["observation"], log["action"]] / log["propensity"]
        ratio = step_ratio.reshape(-1, workload.horizon).cumprod(1).astype("f4")
        weighted_reward = ratio * log["reward"].reshape(ratio.shape)
        rng = np.random.default_rng(0)
        batches = baselines.draw_weight_batches(rng, len(ratio), num_replicates, 250)
        return np.concatenate([((w @ weighted_reward) / (w @ ratio)).sum(1) for w in batches])

    model = fqe.ImportanceSampling(weighted=True)
    return build_bootstrap_case(
        dataclasses.replace(workload, model=model, bootstrap_numpy=bootstrap_numpy)
    )


def build_doubly_robust_case(workload: Workload) -> Case:
    """The baseline only refits the tables of the two folds, and omits the correction."""
    model = fqe.DoublyRobust(workload.model)
    workload = dataclasses.replace(add_uniform_propensities(workload), model=model)
    return build_bootstrap_case(workload)._replace(num_baseline_calls=2)


def build_cluster_case(workload: Workload) -> Case:
    resampling = fqe.ByCluster(np.arange(workload.num_episodes) // 4)
    return build_bootstrap_case(workload, resampling=resampling)


def build_interval_case(workload: Workload, method: str) -> Case:
    """Start from finished replicates. SciPy's BCa needs a jackknife, here of the mean return."""
    result, returns = workload.bootstrap(), workload.build_episodes().returns()
    scipy_result = SimpleNamespace(bootstrap_distribution=result.replicates)
    jitted = jax.jit(lambda result: result.interval(0.9, method))

    def run_baseline() -> object:
        if method == "bca":
            return stats.bootstrap(
                (returns,), np.mean, n_resamples=0, bootstrap_result=scipy_result
            )
        rng = np.random.default_rng(0)
        batches = baselines.draw_weight_batches(rng, len(returns), workload.num_replicates, 250)
        return [weights @ np.stack([returns, returns**2], 1) for weights in batches]

    return Case(lambda: result.interval(0.9, method), run_baseline, lambda: jitted(result))


def build_read_case(workload: Workload, suffix: str) -> Case:
    """The states are text. The baseline reads, integer-codes and sorts them with pandas."""
    import pandas as pd

    frame = pd.DataFrame(workload.log).drop(columns="next_observation")
    frame["observation"] = "s" + frame["observation"].astype(str)
    directory = tempfile.TemporaryDirectory()
    path = Path(directory.name, f"log.{suffix}")
    write_file, read_file = {
        "csv": (lambda: frame.to_csv(path, index=False), pd.read_csv),
        "parquet": (lambda: frame.to_parquet(path), pd.read_parquet),
        "jsonl": (
            lambda: frame.to_json(path, orient="records", lines=True),
            lambda path: pd.read_json(path, lines=True, engine="pyarrow"),
        ),
    }[suffix]
    write_file()

    def run_baseline(directory: object = directory) -> object:  # the reference prevents its removal
        table = read_file(path).sort_values("episode", kind="stable")
        table["observation"] = pd.factorize(table["observation"], sort=True)[0]
        return table.groupby("episode")["observation"].shift(-1)

    return Case(lambda: fqe.read(path), run_baseline, num_bytes=path.stat().st_size)


def build_storage_case(workload: Workload) -> Case:
    data, directory = workload.build_episodes(), tempfile.TemporaryDirectory()

    def run_eager() -> object:
        fqe.save(Path(directory.name, "log.fqe"), data)
        return fqe.load(Path(directory.name, "log.fqe"))

    def run_baseline() -> object:
        np.savez(Path(directory.name, "log.npz"), **workload.log)
        return dict(np.load(Path(directory.name, "log.npz")))

    num_bytes = 2 * sum(column.nbytes for column in workload.log.values())
    return Case(run_eager, run_baseline, num_bytes=num_bytes)


class Feature(NamedTuple):
    build_workload: Callable[..., Workload] = build_random_mdp
    build_case: Callable[[Workload], Case] = build_bootstrap_case

    def build(self, scale: float = 1.0) -> Case:
        return self.build_case(self.build_workload(scale=scale))


DEVICE_FEATURES = {
    "Tabular": Feature(),
    "Tabular, 20 episodes": Feature(partial(build_random_mdp, 20)),
    "Tabular, 100,000 episodes": Feature(partial(build_random_mdp, 100_000)),
    "Tabular, horizon 1": Feature(partial(build_random_mdp, 40_000, 1)),
    "Tabular, horizon 2,000": Feature(partial(build_random_mdp, 100, 2000)),
    "Tabular, 2 actions": Feature(partial(build_random_mdp, num_actions=2)),
    "Tabular, 100 actions": Feature(partial(build_random_mdp, num_actions=100)),
    "Tabular, one episode of 50,000 steps": Feature(
        partial(build_random_mdp, extra_episode_length=50_000)
    ),
    "Tabular, continuous rewards": Feature(partial(build_random_mdp, reward_noise=1.0)),
    "Tabular, per step": Feature(build_case=build_per_step_case),
    "Linear, d = 8": Feature(partial(build_linear, num_features=8)),
    "Linear, d = 512, 100 replicates": Feature(partial(build_linear, 0, 500, 100, 512)),
    "ImportanceSampling": Feature(
        partial(build_random_mdp, 20_000), build_importance_sampling_case
    ),
    "DoublyRobust": Feature(build_case=build_doubly_robust_case),
    "ByCluster": Feature(build_case=build_cluster_case),
    "Exponential": Feature(build_case=partial(build_bootstrap_case, resampling=fqe.Exponential())),
    "compare, 5 policies": Feature(build_case=build_compare_case),
    "evaluate, tabular, 100,000 episodes": Feature(
        partial(build_cliff, 0, 100_000), build_evaluate_case
    ),
    "evaluate, linear, d = 64": Feature(build_linear, build_evaluate_case),
    "BCa interval": Feature(build_case=partial(build_interval_case, method="bca")),
    "Studentized interval": Feature(build_case=partial(build_interval_case, method="studentized")),
}
_build_million_rows = partial(build_random_mdp, 50_000)
FEATURES = DEVICE_FEATURES | {
    "read, CSV": Feature(_build_million_rows, partial(build_read_case, suffix="csv")),
    "read, Parquet": Feature(_build_million_rows, partial(build_read_case, suffix="parquet")),
    "read, JSON Lines": Feature(_build_million_rows, partial(build_read_case, suffix="jsonl")),
    "save and load": Feature(_build_million_rows, build_storage_case),
}
