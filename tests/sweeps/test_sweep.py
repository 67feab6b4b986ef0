import dataclasses
import doctest
import random
import time

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxfqe as fqe
from jaxfqe import envs
from jaxfqe.sweeps import running
from tests.sweeps import studies
from tests.sweeps.studies import ENV, HORIZON, TARGET, UNIFORM, make_problem, run_sweep


def test_the_table_follows_from_the_datasets_and_the_intervals_cover():
    intervals = {"normal": "normal", "point": lambda result, level: (result.estimate,) * 2}
    result = run_sweep(intervals=intervals, levels=[0.5, 0.9], num_datasets=200)
    table, truth = result.to_frame(), envs.exact_value(ENV, TARGET, HORIZON)
    groups = result.datasets().groupby(["interval", "level"], sort=False)
    for row, ((interval, level), datasets) in zip(table.itertuples(), groups, strict=True):
        is_covered, error = (
            (datasets.low <= truth) & (truth <= datasets.high),
            datasets.estimate - truth,
        )
        assert (row.interval, row.level, row.truth) == (interval, level, truth)
        expected = {
            "coverage": is_covered.mean(),
            "coverage_se": is_covered.std(ddof=0) / 200**0.5,
            "lower_too_high": (datasets.low > truth).mean(),
            "silent_miss": (~is_covered & ~datasets.warned).mean(),
            "width": (datasets.high - datasets.low).mean(),
            "true_width": np.ptp(error.quantile([0.5 - level / 2, 0.5 + level / 2])),
            "bias": error.mean(),
            "bias_se": error.sem(),
            "rmse": (error**2).mean() ** 0.5,
        }
        assert {name: getattr(row, name) for name in expected} == pytest.approx(expected)
        if interval == "normal":
            assert stats.binomtest(is_covered.sum(), 200, level).pvalue > 1e-4
    assert "coverage" in repr(result) and "coverage" in result._repr_html_()


def test_one_compiled_program_agrees_with_eager_fits():
    corridor = make_problem(loggers={"uniform": UNIFORM}, models={})
    eager, compiled = (
        run_sweep(corridor, num_datasets=19, compiled=mode) for mode in (False, True)
    )
    # Where replicates tie with the estimate, rounding can move a BCa limit to the next replicate.
    columns = ["estimate", "standard_error", "analytic_error", "unseen_share", "warned"]
    eager, compiled = (result.datasets()[columns] for result in (eager, compiled))
    pd.testing.assert_frame_equal(eager, compiled, rtol=1e-4, atol=1e-6)


def test_a_compiled_cell_fits_per_step_after_a_failed_step_check():
    # Every episode has two steps of reward 1, which a pooled constant values at 1.5.
    env = fqe.envs.FiniteMDP.from_arrays(
        np.eye(3)[[1, 2, 2], None], np.ones((3, 1)), [1, 0, 0], terminal=[False, False, True]
    )
    models = {"constant": fqe.Linear(lambda state, action: np.ones(1))}
    problem = fqe.Problem(env, {"on-policy": None}, {"only": np.ones((3, 1))}, [2], models=models)
    result = run_sweep(problem, num_datasets=2, num_replicates=0, compiled=True)
    np.testing.assert_allclose(result.datasets().estimate, 2, 1e-5)


def test_a_cell_does_not_depend_on_the_rest_of_the_grid_and_methods_share_their_datasets():
    models = {"mean": fqe.LoggedReturn(), "again": fqe.LoggedReturn()}
    larger = run_sweep(make_problem(loggers={"uniform": UNIFORM, "on-policy": None}, models=models))
    datasets = larger.datasets().groupby(["logger", "model"]).estimate.agg(list)
    alone = run_sweep(num_replicates=0).datasets().estimate.tolist()
    assert datasets["on-policy", "mean"] == datasets["on-policy", "again"] == alone
    assert len(set(alone)) > 1 and datasets["uniform", "mean"] != alone


@dataclasses.dataclass(frozen=True)
class RejectingModel(fqe.LoggedReturn):
    """Raises on a dataset whose transition count is not a multiple of `divisor`."""

    divisor: int = 2

    def prepare(self, task, summary):
        if task.data.num_transitions % self.divisor:
            raise ValueError("indivisible length")
        return super().prepare(task, summary)


def test_a_failed_dataset_counts_as_a_miss():
    result = run_sweep(make_problem(models={"rejecting": RejectingModel()}), num_datasets=30)
    (row,), datasets = result.table(), result.datasets()
    failed = datasets.failure == "indivisible length"
    assert 0 < row["failed"] == failed.mean() < 1 and row["coverage"] <= 1 - row["failed"]
    assert datasets.warned[failed].all() and row["num_datasets"] == 30
    with pytest.raises(
        ValueError,
        match=r"All 7 datasets failed input validation\. First error: indivisible length",
    ):
        run_sweep(make_problem(models={"rejecting": RejectingModel(1000)}))


def test_a_killed_sweep_keeps_its_finished_cells_and_resumes_to_the_same_table(tmp_path):
    process = studies.start_subprocess(
        f"from tests.sweeps import studies as s; s.run_many_cells({str(tmp_path)!r})"
    )
    try:
        while not any(tmp_path.glob("cell-*")) and process.poll() is None:
            time.sleep(0.005)
        time.sleep(random.Random(0).uniform(0, 0.1))  # the kill time also varies with system load
    finally:
        process.kill()
        process.wait()
    saved_files = {path: path.read_bytes() for path in tmp_path.glob("cell-*")}
    resumed = studies.run_many_cells(tmp_path)
    assert saved_files and all(
        path.read_bytes() == content for path, content in saved_files.items()
    )
    assert len(list(tmp_path.glob("cell-*"))) == 12
    # Padding, and so float32 rounding, depends on the datasets that a process has seen.
    pd.testing.assert_frame_equal(
        resumed.to_frame(), studies.run_many_cells(None).to_frame(), atol=1e-5
    )


def make_scaled_interval(factor):
    return {"scaled": lambda result, level: factor * np.array(result.interval(level))}


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"key": jax.random.key(1)}, "key"),
        ({"num_replicates": 101}, "num_replicates"),
        ({"intervals": make_scaled_interval(2)}, "intervals"),
        ({"corridor": make_problem(targets={"greedy": UNIFORM})}, "targets"),
    ],
)
def test_resuming_with_other_settings_is_rejected(tmp_path, overrides, name):
    first = run_sweep(folder=tmp_path, intervals=make_scaled_interval(1))
    assert (
        run_sweep(folder=tmp_path, intervals=make_scaled_interval(1))
        .timings()
        .equals(first.timings())
    )
    with pytest.raises(ValueError, match=f"other settings .*{name}"):
        run_sweep(folder=tmp_path, **{"intervals": make_scaled_interval(1)} | overrides)


def test_the_docstring_example_runs():
    results = doctest.testmod(running)
    assert results.attempted and not results.failed


@pytest.mark.quick
def test_a_damaged_cell_is_named_with_its_remedy(tmp_path):
    run_sweep(folder=tmp_path)
    (path,) = tmp_path.glob("cell-*")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=f"{path.name} is damaged.*delete it"):
        run_sweep(folder=tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_problem(horizons=[None]), "set `log_horizon`"),
        (lambda: make_problem(targets=[TARGET]), "targets must be a dict"),
        (lambda: run_sweep(num_episodes=[40, 40]), "no duplicates"),
        (lambda: run_sweep(num_datasets=0), "num_datasets is 0"),
        (lambda: run_sweep(levels=90), "level is 90"),
        (lambda: run_sweep(intervals="exact"), "method is 'exact'"),
    ],
)
def test_invalid_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
