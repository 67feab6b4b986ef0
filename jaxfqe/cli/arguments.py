"""The arguments of each command."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, get_args

from jaxfqe._core.validation import require_integer
from jaxfqe._version import __version__
from jaxfqe.cli.models import ESTIMATOR_NAMES, FEATURES_BY_NAME, MODEL_NAMES
from jaxfqe.inference.replication import MAX_REPLICATE_COUNT
from jaxfqe.inference.result import IntervalMethod
from jaxfqe.io import Layout

_MULTI_COLUMN_OPTIONS = ("observation", "next_observation", "categorical", "names")
_PLOT_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")
_MAX_INTEGER = 2**30 - 1
_POLICY_HELP = (
    "a rule such as \"'drug' if age > 50 else 'none'\"; "
    "a file with a row for each state; columns of the log, such as 'p_*' or 'advice'; "
    "'logged'; 'uniform'; or 'always:ACTION'"
)
_FLAG_KEYWORDS = (
    *(field.name for field in dataclasses.fields(Layout)),
    *("horizon", "discount", "policy", "cluster", "num_replicates"),
    *("model", "estimator", "features", "per_step"),
)
_OPTIONS_BY_PYTHON_TEXT = {  # the remedies of the model checks
    "`WithHistory(model)` or `Auto()`": "`model=auto`",
    "`Auto()`": "`model=auto`",
    "`DoublyRobust`": "`estimator=doubly-robust`",
    "`resampling=ByCluster(ids)`": "`cluster=COL`",
}
_INVALID_CHOICE = re.compile(r"invalid choice: '(.*)' \(choose from (.*)\)")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse's own `suggest_on_error` requires Python 3.14.
        if match := _INVALID_CHOICE.search(message):
            choices = match[2].replace("'", "").split(", ")
            if similar := difflib.get_close_matches(match[1], choices, n=1):
                message = message.replace(" (choose", f", maybe you meant {similar[0]!r}? (choose")
        raise ValueError(f"{message.removesuffix('.')}. See '{self.prog} --help'.")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line, or raise `ValueError`."""
    parser = _Parser("jaxfqe", description="Estimate a policy's value and interval from a log.")
    parser.add_argument("--version", action="version", version=f"jaxfqe {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary.capitalize() + ".")

    demo = add_command("demo", "evaluate a policy in a simulator, and compare with its exact value")
    demo.add_argument("--episodes", type=_make_integer_type(2), default=1000, help="default: 1000")
    demo.set_defaults(curves=None)
    _add_output_arguments(demo)
    evaluate = add_command("evaluate", "estimate one policy's value")
    evaluate.add_argument("--policy", required=True, help=_POLICY_HELP)
    compare = add_command("compare", "estimate several policies' values and their differences")
    compare.add_argument(
        "--policy",
        required=True,
        nargs="+",
        action="extend",
        metavar="[NAME=]POLICY",
        help=f"two or more, of which the first is the baseline. Each is {_POLICY_HELP}",
    )
    compare.add_argument("--minimize", action="store_true", help="a lower value is better")
    evaluate.set_defaults(minimize=False)
    for command in (evaluate, compare):
        _add_evaluation_arguments(command)
        _add_output_arguments(command)
        _add_layout_arguments(command)
    return parser.parse_args(argv)


def _add_evaluation_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log", help="a CSV, Parquet, JSON Lines, NPZ or HDF5 file with one row per step")
    add(
        "--horizon", type=_make_integer_type(1), help="number of steps (default: until termination)"
    )
    discount_type = _make_float_type(lambda value: 0 <= value <= 1, "a number from 0 to 1")
    add("--discount", type=discount_type, default=1.0, help="per step (default: 1)")
    add("--model", choices=MODEL_NAMES, help="default: auto, which selects it from the log")
    add("--features", choices=FEATURES_BY_NAME, help="the features of a linear model")
    add("--per-step", action=argparse.BooleanOptionalAction, help="fit each step on its own rows")
    add("--estimator", choices=ESTIMATOR_NAMES, default="fqe", help="the last two use propensities")
    add("--cluster", metavar="COL", help="resample clusters of episodes, such as patients")
    add("--by", metavar="COL", help="also report subgroups, by a column or as in 'age > 50'")
    curves_help = "save a plot of the cumulative value by step, which for events is the risk curve"
    add("--curves", type=_parse_plot_path, metavar="FILE", help=curves_help)


def _add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("interval and output").add_argument
    level_type = _make_float_type(lambda x: 0 < x < 1, "a number between 0 and 1, such as 0.95")
    add("--level", type=level_type, default=0.9, help="confidence level (default: 0.9)")
    add("--method", choices=get_args(IntervalMethod.__value__), default="bca", help="default: bca")
    flags = ("--num-replicates", "--replicates")
    count_type = _make_integer_type(2, MAX_REPLICATE_COUNT)
    add(*flags, type=count_type, default=2000, metavar="N", help="default: 2000")
    add("--seed", type=_make_integer_type(0), default=0, help="default: 0")
    add("--json", action="store_true", help="print one JSON object")
    plot_help = "save a plot (default: jaxfqe.png)"
    add(
        "--plot",
        type=_parse_plot_path,
        nargs="?",
        const="jaxfqe.png",
        metavar="FILE",
        help=plot_help,
    )


def _add_layout_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "reading the log",
        "Conventional column names are detected. COL is a name, comma-separated names, a pattern "
        "such as 'lab_*', or 'none'.",
    )
    for field in dataclasses.fields(Layout):
        value_type, choices = field.metadata["type"], field.metadata["choices"]
        settings: dict[str, Any] = {"type": value_type, "choices": choices or None}
        if value_type is bool:
            settings = {"action": argparse.BooleanOptionalAction}
        elif value_type not in (str, int):
            nargs = "+" if field.name in _MULTI_COLUMN_OPTIONS else 1
            settings = {"action": "extend", "nargs": nargs, "metavar": "COL"}
        elif choices:
            settings["metavar"] = "|".join(choices)
        group.add_argument(_format_flag(field.name), help=field.metadata["help"], **settings)


def get_layout_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `read`."""
    layout = {field.name: getattr(options, field.name) for field in dataclasses.fields(Layout)}
    if layout["names"]:
        layout["names"] = ",".join(layout["names"]).split(",")
    return {name: False if value == ["none"] else value for name, value in layout.items()}


def replace_keywords_with_flags(message: str) -> str:
    """Rewrite the keyword arguments in a message of the library as command-line flags."""

    def format_option(match: re.Match[str]) -> str:
        name, value = match[1], match[2]
        if name not in _FLAG_KEYWORDS:
            return match[0]
        if name in ("wide", "day_first", "per_step") and value:
            return _format_flag(name if value == "True" else f"no_{name}")
        value = "none" if value == "False" else re.sub(r'^"([\w.,]+)"$', r"\1", value or "")
        return f"{_format_flag(name)} {value}".strip()

    for python_text, option in _OPTIONS_BY_PYTHON_TEXT.items():
        message = message.replace(python_text, option)
    return re.sub(r"`(\w+)(?:=([^`]+))?`", format_option, message)


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _make_float_type(is_valid: Callable[[float], bool], requirement: str) -> Callable[[str], float]:
    def parse_float(text: str) -> float:
        try:
            if is_valid(value := float(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"the value is {text!r}, but must be {requirement}.")

    return parse_float


def _make_integer_type(min_value: int, max_value: int = _MAX_INTEGER) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        try:
            value = int(text) if re.fullmatch(r"\s*[+-]?\d+(_\d+)*\s*", text) else text
            return require_integer("the value", value, min_value, max_value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_integer


def _parse_plot_path(text: str) -> Path:
    path = Path(text).expanduser()
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} does not end in {', '.join(_PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the directory {path.parent} does not exist")
    return path
