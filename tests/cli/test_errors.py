"""A user error prints one line on standard error, and gives exit status 2."""

import io
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import jaxfqe
from jaxfqe.cli import main
from jaxfqe.cli.process import show_activity
from tests.cli.logs import make_continuous_log, make_ward_log

UNIFORM_COMMAND = "evaluate log.csv --policy uniform"
FILE_BUILDERS = {
    "partial.csv": lambda: "state,action\nmild,wait\n",
    "empty_cell.csv": lambda: (
        make_ward_log().assign(reward=lambda log: log.reward.shift(-1)).to_csv(index=False)
    ),
    "renamed.csv": lambda: make_ward_log().rename(columns={"reward": "gain"}).to_csv(index=False),
    "one.csv": lambda: "episode,state,action,reward\n1,a,x,1\n1,b,x,2\n",
    "measured.csv": lambda: make_continuous_log().to_csv(index=False),
    "doses.csv": lambda: make_continuous_log(continuous=True).to_csv(index=False),
    "huge.csv": lambda: (
        "state,action,reward\n" + "".join(f"{row // 2},{row // 2},1\n" for row in range(22_000))
    ),
}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("evalute", "maybe you meant 'evaluate'"),
        ("evaluate log.csv", "required: --policy"),
        ("demo --episodes 1", "is 1, but must be an integer from 2"),
        ("demo --seed x", "is 'x', but must be an integer from 0"),
        (f"{UNIFORM_COMMAND} --time-limit 0", "--time-limit is 0, but must be an integer"),
        (f"{UNIFORM_COMMAND} --level 95", "such as 0.95"),
        (f"{UNIFORM_COMMAND} --discount nan", "must be a number from 0 to 1"),
        (f"{UNIFORM_COMMAND} --plot page.doc", "does not end in .png"),
        (f"{UNIFORM_COMMAND} --plot nowhere/page.png", "the directory nowhere does not exist"),
        (f"{UNIFORM_COMMAND} --reward gain", "--reward is 'gain', but the table has no column"),
        (f"{UNIFORM_COMMAND} --encoding klingon", "--encoding is 'klingon'"),
        (f"{UNIFORM_COMMAND} --ends cut_off", "Pass --horizon"),
        (f"{UNIFORM_COMMAND} --cluster reward", "Use one value per episode"),
        (f"{UNIFORM_COMMAND} --model sieve", "Use --model tabular"),
        (f"{UNIFORM_COMMAND} --model sieve --no-per-step", "always fitted per step"),
        (
            f"{UNIFORM_COMMAND} --model tabular --features radial",
            "only a linear model has --features",
        ),
        ("evaluate absent.csv --policy uniform", "absent.csv: No such file"),
        ("evaluate . --policy uniform", "the path is a directory"),
        (
            "evaluate empty_cell.csv --policy uniform",
            "empty_cell.csv: row 901, column 'reward' is empty",
        ),
        ("evaluate renamed.csv --policy uniform", "Select it with --reward"),
        ("evaluate one.csv --policy uniform", "at least 2 episodes"),
        ("evaluate log.csv --policy absent.csv", "there is no such file"),
        ("evaluate log.csv --policy best", "must be 'logged', 'uniform'"),
        ("evaluate log.csv --policy always:pray", "Use one of 'treat' and 'wait'"),
        (
            "evaluate log.csv --policy partial.csv",
            "partial.csv: the policy has no rule for 1 state",
        ),
        ("evaluate measured.csv --policy uniform --model tabular", "use --model linear"),
        ("evaluate measured.csv --policy policy.csv", "too many for a table"),
        ("evaluate doses.csv --policy uniform", "Supply the target's actions as columns"),
        ("evaluate huge.csv --policy uniform --episode none", "11,000 states and 11,000 actions"),
        ("evaluate log.csv --policy 'hospital > 3'", "Add it to --observation"),
        ("evaluate log.csv --policy 'treat if state = 1'", "syntax is invalid"),
        ("evaluate doses.csv --policy always:high", "each logged action is 1 finite number"),
        (f"{UNIFORM_COMMAND} --by reward", "unknown before the action"),
        ("compare log.csv --policy uniform", "at least two policies"),
        ("compare log.csv --policy uniform uniform", "Use NAME=POLICY"),
    ],
)
def test_user_error_prints_one_line(command, message, capsys):
    for name in FILE_BUILDERS.keys() & command.split():
        Path(name).write_text(FILE_BUILDERS[name]())
    assert main(shlex.split(command)) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("jaxfqe: error: ")
    assert err.count("\n") == 1
    assert message in err


def test_version_flag_prints_the_package_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"jaxfqe {jaxfqe.__version__}\n"


def test_process_exits_with_the_status(working_directory):
    root = str(Path(jaxfqe.__file__).parent.parent)
    environment = os.environ | {"PYTHONPATH": root, "XDG_CACHE_HOME": str(working_directory)}
    command = [sys.executable, "-m", "jaxfqe", "evaluate", "absent.csv", "--policy", "uniform"]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr == "jaxfqe: error: absent.csv: No such file or directory\n"


@pytest.mark.parametrize(
    ("is_terminal", "expected_output"), [(True, "Go...\r     \r"), (False, "")]
)
def test_activity_is_shown_only_on_a_terminal_and_clears_its_line(
    is_terminal, expected_output, monkeypatch
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with show_activity("Go"):
        pass
    assert stream.getvalue() == expected_output
