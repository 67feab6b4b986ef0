"""The model and the settings that are selected for a log."""

import shlex

import numpy as np
import pytest

import jaxfqe as fqe
from jaxfqe.cli.arguments import parse_arguments
from jaxfqe.cli.jobs import plan_evaluation
from jaxfqe.cli.targets import is_rule, parse_named_targets
from jaxfqe.inference.fitting import build_task
from tests.cli.logs import make_continuous_log, make_ward_log


def build_plan(log, options=""):
    log.to_csv("log.csv", index=False)
    parsed = parse_arguments(shlex.split(f"evaluate log.csv --policy advice {options}"))
    return plan_evaluation(parsed, {"new": parsed.policy})


BINARY_LOG = make_continuous_log(stages=1).round().clip(0, 1).drop(columns="episode")
STAGED_LOG = make_ward_log().assign(patient=np.arange(900) // 3).drop(columns="terminated")


@pytest.mark.parametrize(
    ("log", "options", "model_type", "description"),
    [
        (make_ward_log(), "", fqe.Auto, ""),
        (make_continuous_log(), "--model auto", fqe.Auto, ""),
        (make_ward_log(), "--model tabular", fqe.Tabular, "tabular, 2 states and 2 actions"),
        (STAGED_LOG, "--model tabular --per-step", fqe.Tabular, "2 actions, one fit per step"),
        (BINARY_LOG, "--model tabular", fqe.Tabular, "4 states and 2 actions"),
        (make_continuous_log(40), "--model neural", fqe.Neural, "of 40 observation columns"),
        (make_continuous_log(), "--model sieve", fqe.Sieve, "one fit per step"),
        (make_continuous_log(), "--features tiles", fqe.Linear, "of 2 observation columns"),
        (make_ward_log(), "--model linear", fqe.Linear, "one-hot features of 1 observation column"),
        (make_ward_log(), "--estimator doubly-robust", fqe.DoublyRobust, ""),
        (make_ward_log(), "--estimator importance-sampling", fqe.ImportanceSampling, "sampling"),
    ],
)
def test_model_is_built_and_described(log, options, model_type, description):
    (job,) = build_plan(log, options).jobs
    assert type(job.model.model) is model_type
    assert job.model.description.endswith(description)


@pytest.mark.parametrize(
    ("log", "options", "per_step"),
    [
        (STAGED_LOG, "--no-per-step", False),
        (make_continuous_log(), "--per-step", True),
        (make_continuous_log(130), "--model linear", None),
    ],
)
def test_options_constrain_the_automatic_selection(log, options, per_step):
    (job,) = build_plan(log, options).jobs
    task, _ = build_task(job.data, job.policies["new"], None, 1.0, None)
    selection = job.model.model.select(task, [task.policy])
    assert not isinstance(selection.model, fqe.Neural)
    assert selection.model.per_step is per_step
    assert selection.description.endswith("one fit per step") == bool(per_step)


def test_time_limit_of_most_episodes_is_the_horizon():
    log = make_continuous_log(stages=12).assign(reward=1.0)
    plan = build_plan(log)
    assert plan.settings["horizon"] == 12
    assert "is used as `horizon`" in plan.notes[-1]
    assert build_plan(log, "--horizon 5").settings["horizon"] == 5
    assert build_plan(log, "--discount 0.9").settings["horizon"] is None


def test_clusters_are_read_from_a_column():
    resampling = build_plan(make_ward_log(), "--cluster hospital").settings["resampling"]
    assert (
        resampling.cluster.tolist() == make_ward_log().groupby("patient").hospital.first().tolist()
    )


def test_only_an_equals_sign_outside_a_comparison_ends_a_name():
    rules = ["1 if x == 1 else 0", "x >= 1", "x != 1", "'a=b'"]
    assert parse_named_targets(rules) == dict(zip(rules, rules, strict=True))
    named = parse_named_targets(["age>50=x == 1", "doctor's=advice"])
    assert named == {"age>50": "x == 1", "doctor's": "advice"}


def test_rules_are_distinguished_from_columns_and_files():
    columns = ("action", "reward", "x", "x_4", "P(wait)", "p_0", "p_1")
    log = fqe.io.read_log({name: [0, 1] for name in columns})
    assert all(is_rule(target, log) for target in ("-x", "x / 4", "x/4", "0.5", "'drug'", "2*x"))
    assert not any(is_rule(target, log) for target in ("p_*", "p_0,p_1", "P(wait)", "a/b-c.csv"))
