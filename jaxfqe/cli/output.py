"""Output of results as JSON, text and plots. The text is formatted from the JSON record."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import math
import shutil
import textwrap
from collections.abc import Generator
from pathlib import Path

from jaxfqe import Bootstrap, Comparison, plots
from jaxfqe._core.formatting import (
    format_count,
    format_text_table,
    make_number_formatter,
    sanitize_text,
)
from jaxfqe.cli.arguments import replace_keywords_with_flags
from jaxfqe.cli.process import show_activity
from jaxfqe.cli.records import Record
from jaxfqe.io.atomic_files import open_atomically
from jaxfqe.plots.style import Figure

_LABEL_WIDTH = 16


def print_record(record: Record, result_lines: list[str], options: argparse.Namespace) -> None:
    """Print `record` as JSON, or as `result_lines` between the settings and the warnings."""
    if options.json:
        print(json.dumps(_as_json_value(record), indent=2))
        return
    sizes = [format_count(record[f"num_{noun}s"], noun) for noun in ("episode", "transition")]
    horizon = record["horizon"]
    estimand = "the sum of rewards "
    estimand += f"over {format_count(horizon, 'step')}" if horizon else "until termination"
    if record["discount"] < 1:
        estimand += f", discounted by {record['discount']:g}"
    header_lines = [
        format_field("Log", ", ".join(sizes)),
        *(format_field("", note) for note in record["notes"]),
        *_format_models(record),
        format_field("Value", estimand),
    ]
    if record.get("minimize"):
        header_lines.append(format_field("", "A lower value is better."))
    plot_lines = [
        format_field("Plot", str(path)) for path in (options.plot, options.curves) if path
    ]
    paragraphs = [header_lines, result_lines, _format_checks(record) + _format_warnings(record)]
    for label, subgroup in record.get("subgroups", {}).items():
        size = format_count(subgroup["num_episodes"], "episode")
        title = format_field("Subgroup", f"{record['by']}: {label}, {size}")
        paragraphs.append([title, *_format_models(subgroup, with_reasons=False)])
        paragraphs += [format_comparison(record | subgroup), _format_warnings(subgroup)]
    print("\n\n".join("\n".join(lines) for lines in [*paragraphs, plot_lines] if lines))


def _format_warnings(record: Record) -> list[str]:
    return [format_field("Warning", warning) for warning in record["warnings"]]


def _get_policy_records(record: Record) -> dict[str, Record]:
    return record.get("policies") or {record["policy"]: record}


def _format_models(record: Record, with_reasons: bool = True) -> list[str]:
    """Describe each distinct model with its reasons, and its policies if there are several."""
    names_by_model: dict[tuple[str, ...], list[str]] = {}
    for name, summary in _get_policy_records(record).items():
        reasons = summary["model_reasons"] if with_reasons else ()
        names_by_model.setdefault((summary["model"], *reasons), []).append(name)
    lines = []
    for (description, *reasons), names in names_by_model.items():
        scope = f" (for {', '.join(names)})" if len(names_by_model) > 1 else ""
        lines += [format_field("Model", description + scope)]
        lines += [format_field("", reason) for reason in reasons]
    return lines


def _format_checks(record: Record) -> list[str]:
    """List the checks that all policies passed, and those that any failed."""
    has_failed: dict[str, bool] = {}
    for summary in _get_policy_records(record).values():
        for name, check in summary["checks"].items():
            label = name.replace("_", " ")
            has_failed[label] = has_failed.get(label, False) or check["failed"]
    sentences = [
        f"{outcome}: {', '.join(labels)}."
        for outcome, is_failure in (("Failed", True), ("Passed", False))
        if (labels := [label for label, failed in has_failed.items() if failed == is_failure])
    ]
    return [format_field("Model checks", " ".join(sentences))] if sentences else []


def format_field(label: str, text: str) -> str:
    """Wrap `text` to the terminal's width, with `label` in the margin."""
    return textwrap.fill(
        sanitize_text(replace_keywords_with_flags(text)),
        min(max(shutil.get_terminal_size((100, 0)).columns, 60), 100),
        initial_indent=label.ljust(_LABEL_WIDTH),
        subsequent_indent=" " * _LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )


def format_estimate(record: Record) -> list[str]:
    estimate, interval, standard_error = _format_numbers(record)
    method = f"{record['method']}, {record['num_replicates']:,} replicates"
    return [
        format_field("Policy", record["policy"]),
        format_field("Estimate", estimate),
        format_field(_format_interval_title(record), f"{interval} ({method})"),
        format_field("Standard error", standard_error),
    ]


def format_comparison(record: Record) -> list[str]:
    title, ratios = _format_interval_title(record), record["ratios"]
    rows = [["Policy", "Estimate", title, "Best in", ""]]
    for name, summary in record["policies"].items():
        rows.append([name, *_format_numbers(summary)[:2], f"{summary['probability_best']:.0%}", ""])
    if record["differences"]:
        ratio_titles = ["Ratio", title] if ratios else ["", ""]
        rows += [[""] * 5, [f"Against {record['baseline']}", "Difference", title, *ratio_titles]]
    for name, summary in record["differences"].items():
        ratio = _format_numbers(ratios[name])[:2] if ratios else ("", "")
        rows.append([name, *_format_numbers(summary)[:2], *ratio])
    lines = format_text_table([[sanitize_text(name), *cells] for name, *cells in rows], "   ")
    if names := [
        name for name, row in record["differences"].items() if row["allows_for_selection"]
    ]:
        note = f"For {' and '.join(names)}, the intervals against the baseline allow for selection."
        lines += ["", format_field("Best", f"{record['best']}. {note}")]
    return lines


def _format_interval_title(record: Record) -> str:
    return f"{100 * record['level']:g}% interval"


def _format_numbers(summary: Record) -> tuple[str, str, str]:
    """Return the estimate, the interval and the standard error as text."""
    low, high = summary["interval"]
    format_number = make_number_formatter(summary["estimate"], high - low)
    interval = f"{format_number(low)} to {format_number(high)}"
    return format_number(summary["estimate"]), interval, format_number(summary["standard_error"])


def _as_json_value(value: object) -> object:
    """Replace non-finite numbers with null, and keywords in messages with flags."""
    if isinstance(value, dict):
        return {name: _as_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [
            replace_keywords_with_flags(item) if isinstance(item, str) else _as_json_value(item)
            for item in value
        ]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def save_plot(result: Bootstrap | Comparison, options: argparse.Namespace) -> None:
    if options.plot:
        with _open_figure(options.plot) as figure:
            plots.summary(result, options.level, options.method, figure=figure)


def save_curves(comparisons: dict[int, Comparison], options: argparse.Namespace) -> None:
    with _open_figure(options.curves) as figure:
        plots.curves(comparisons, options.level, options.method, ax=figure.subplots())


@contextlib.contextmanager
def _open_figure(path: Path) -> Generator[Figure]:
    """Yield a figure, and write `path` only once it has been rendered in full."""
    with show_activity(f"Plotting {path}"):
        import matplotlib.figure  # unlike pyplot, it never opens a window

        figure, buffer = matplotlib.figure.Figure((6.4, 4), layout="constrained"), io.BytesIO()
        yield figure
        figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=150)
        with open_atomically(path) as file:
            file.write(buffer.getvalue())
