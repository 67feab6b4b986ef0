"""The command on the page about a cohort, against the simulator's true risks."""

import re

import pytest
from matplotlib.image import imread

from tests.test_docs import ROOT, find_examples

PAGE = ROOT / "docs" / "cohort.md"


def test_command_gives_the_printed_results_and_covers_the_true_risks(run_command):
    namespace, text = {}, PAGE.read_text("utf-8")
    exec(find_examples(PAGE)[0][1], namespace)
    command = re.search(r"```sh\njaxfqe (.*?)```", text, re.DOTALL)[1].replace("\\\n", "")
    record = run_command(f"{command} --json")
    assert (record["best"], record["warnings"]) == ("early", [])
    for name, threshold in {"late": 170, "early": 140}.items():
        cohort = namespace["simulate_cohort"](100_000, lambda pressure, t=threshold: pressure > t)
        risks = cohort.groupby("visit").outcome.sum().cumsum() / 100_000
        for point, risk in zip(record["curves"][name], risks, strict=True):
            assert abs(point["estimate"] - risk) < 3 * point["standard_error"] < 0.08
        printed = float(re.search(rf"\n{name} +(\S+)", text)[1])
        assert record["policies"][name]["estimate"] == pytest.approx(printed, abs=0.01)
    assert imread("risks.png").std() > 0
