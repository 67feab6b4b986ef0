"""The output of each command."""

import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from jaxfqe import envs
from tests.cli.logs import TARGET_POLICY, compute_reference_value, make_regulator_log, make_ward_log

CASES = Path(__file__).with_name("cases")
UNIFORM = np.full((2, 2), 0.5)


@pytest.mark.parametrize(
    ("policy", "table"),
    [
        ("policy.csv", TARGET_POLICY),
        ("p_treat", TARGET_POLICY),
        ("advice", TARGET_POLICY),
        ("\"'wait' if state == 'mild' else 'treat'\"", TARGET_POLICY),
        ("uniform", UNIFORM),
        ("always:treat", np.array([[1, 0], [1, 0]])),
    ],
)
def test_each_policy_form_gives_the_reference_value(policy, table, run_command):
    record = run_command(f"evaluate log.csv --policy {policy} --model tabular --json")
    assert record["estimate"] == pytest.approx(compute_reference_value(table), rel=1e-4)
    assert record["interval"][0] < record["estimate"] < record["interval"][1]
    assert record["model"] == "tabular, 2 states and 2 actions"
    assert (record["level"], record["warnings"]) == (0.9, [])
    assert record["num_episodes"] == make_ward_log().patient.nunique()


@pytest.mark.quick
def test_text_output_matches_json_and_reports_episode_ends(run_command):
    command = "evaluate log.csv --policy policy.csv --model tabular --level 0.95 --discount 0.9"
    record, text = run_command(f"{command} --json"), run_command(command)
    assert record["estimate"] == pytest.approx(
        compute_reference_value(TARGET_POLICY, discount=0.9), rel=1e-4
    )
    printed_numbers = re.search(r"Estimate +(\S+)\n95% interval +(\S+) to (\S+)", text).groups()
    expected = [record["estimate"], *record["interval"]]
    assert list(map(float, printed_numbers)) == pytest.approx(expected, abs=0.006)
    assert f"{record['num_episodes']} episodes terminated and 0 truncated" in text


def test_interval_depends_only_on_the_seed(run_command):
    first, repeated, other = (
        run_command(f"evaluate log.csv --policy uniform --json --seed {seed}") for seed in (1, 1, 2)
    )
    assert first == repeated
    assert first["estimate"] == other["estimate"]
    assert first["interval"] != other["interval"]


def test_warning_is_printed_with_exit_status_zero(run_command):
    text = run_command(
        "evaluate log.csv --policy uniform --model tabular --replicates 1999 --plot page.png"
    )
    assert "Warning" not in text
    assert imread("page.png").std() > 0
    log = make_ward_log()
    log.loc[0, "reward"] = 1e4
    log.to_csv("log.csv")
    assert re.search(r"Warning .*(\n.*)?'p000'", run_command("evaluate log.csv --policy uniform"))


def test_comparison_uses_paired_replicates(run_command):
    command = "compare log.csv --policy logged rule=policy.csv same=advice --model tabular"
    record = run_command(f"{command} --json")
    logged, rule = (record["policies"][name] for name in ("logged", "rule"))
    mean_return = make_ward_log().groupby("patient").reward.sum().mean()
    assert logged["estimate"] == pytest.approx(mean_return, rel=1e-4)
    assert rule["estimate"] == pytest.approx(compute_reference_value(TARGET_POLICY), rel=1e-4)
    assert (logged["probability_best"], rule["probability_best"]) == (0, 0.5)
    assert (record["baseline"], record["best"]) == ("logged", "rule")
    difference = record["differences"]["rule"]
    assert difference["estimate"] == pytest.approx(rule["estimate"] - mean_return, rel=1e-4)
    # Both values increase with episode length, so that noise cancels only in paired replicates.
    assert difference["standard_error"] < 0.8 * np.hypot(
        rule["standard_error"], logged["standard_error"]
    )

    text = run_command(f"{command} --plot page.svg")
    assert re.search(r"\nAgainst logged .*\nrule .* to .*\nsame .* to ", text)


def test_minimized_comparison_has_ratios_and_subgroups(run_command):
    command = "compare log.csv --policy uniform advice --model tabular --minimize --by half"
    log = make_ward_log().assign(half=lambda log: np.where(log.hospital < 25, "first", "second"))
    log.to_csv("log.csv")
    record = run_command(f"{command} --json")
    values = [compute_reference_value(table) for table in (UNIFORM, TARGET_POLICY)]
    assert (record["best"], record["policies"]["uniform"]["probability_best"]) == ("uniform", 1)
    assert record["ratios"]["advice"]["estimate"] == pytest.approx(values[1] / values[0], rel=1e-4)
    assert re.search(r"Ratio.*\nSubgroup +half: first, 125 ep", run_command(command), re.S)

    first = log.query("half == 'first'")
    expected = compute_reference_value(TARGET_POLICY, log=first)
    expected -= compute_reference_value(UNIFORM, log=first)
    difference = record["subgroups"]["first"]["differences"]["advice"]
    assert difference["estimate"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("horizon_option", ["", "--horizon 6"])
def test_default_model_allows_for_the_end_of_follow_up(horizon_option, run_command):
    options = f"--policy logged always:0 always:1 --observation none {horizon_option} --json"
    record = run_command(f"compare '{CASES / 'followup-end-ignored.csv'}' {options}")
    kaplan_meier = {"logged": 0.519, "always:0": 0.477, "always:1": 0.614}
    for name, summary in record["policies"].items():
        assert summary["estimate"] == pytest.approx(kaplan_meier[name], abs=5e-4)
        assert summary["model"].endswith("one fit per step")
    assert any("depend on the step" in reason for reason in record["model_reasons"])
    assert record["differences"]["always:1"]["allows_for_selection"]
    assert record["warnings"] == []


def test_default_model_uses_the_first_stage_and_reports_why(run_command):
    options = "--policy always:0 always:1 --action dose --observation sex"
    command = f"compare '{CASES / 'first-stage-forgotten.csv'}' {options}"
    record, text = run_command(f"{command} --json"), run_command(command)
    for summary, cell_mean in zip(record["policies"].values(), [0.01, 1.83], strict=True):
        assert summary["estimate"] == pytest.approx(cell_mean, abs=0.015)
        assert summary["checks"]["history"]["failed"] is False
    assert all(reason in " ".join(text.split()) for reason in record["model_reasons"])
    assert re.search(r"Model checks +Passed: .*history", text)

    text = " ".join(run_command(f"{command} --model tabular").split())
    assert re.search(r"Model checks Failed: .*history.* Use --model auto", text)


def test_sparse_integer_age_is_a_measurement(run_command):
    options = "--policy always:0 always:1 --action A --reward week12pain --observation age --json"
    record = run_command(f"compare '{CASES / 'number-in-outcome-name.csv'}' {options}")
    # The standard error of each value is 0.17.
    for summary, expected in zip(record["policies"].values(), [4.75, 3.66], strict=True):
        assert summary["estimate"] == pytest.approx(expected, abs=0.25)
        assert summary["model"].startswith("linear")


def test_doubly_robust_folds_do_not_follow_alternating_states(run_command):
    options = "--policy always:1 --model tabular --per-step --horizon 2 --estimator doubly-robust"
    record = run_command(f"evaluate '{CASES / 'first-visit-dropouts.csv'}' {options} --json")
    assert record["estimate"] == pytest.approx(5.98, abs=0.1)


def test_default_model_is_accurate_for_continuous_states_and_actions(run_command):
    log, value = make_regulator_log()
    log.to_csv("log.csv")
    record = run_command("evaluate log.csv --policy advice --replicates 100 --json")
    assert (record["horizon"], record["model"].split(",")[0]) == (10, "linear")
    assert record["estimate"] == pytest.approx(value, rel=0.01)


@pytest.mark.quick
def test_demo_agrees_with_the_exact_value(run_command):
    cliff = envs.cliff()
    exact = envs.exact_value(cliff, envs.epsilon_greedy(envs.optimal_q(cliff, 100)), 100)
    record = run_command("demo --json")
    assert record["exact_value"] == pytest.approx(exact)
    assert abs(record["estimate"] - exact) < 5 * record["standard_error"] < 2
    text = run_command("demo")
    assert all(title in text for title in ("Estimate", "90% interval", "Exact value", "Time"))
