"""Results as text, as tables in a notebook and as data frames."""

from xml.etree import ElementTree

import jax
import numpy as np
import pytest

from jaxfqe._core.formatting import make_number_formatter
from tests.plots.results import (
    ODD_NAMES,
    build_batch,
    build_comparison,
    build_failed,
    build_normal,
    build_oddly_named,
)

pytestmark = pytest.mark.quick

DISPLAYED_NAMES = [*map(str, ODD_NAMES[:5]), "two lines [2J"]


def test_names_are_escaped_in_html():
    page = ElementTree.fromstring(build_oddly_named()._repr_html_())
    assert {node.tag for node in page.iter()} == {"div", "table", "tr", "th", "td", "p"}
    assert [row[0].text for row in page.iter("tr")] == ["policy", *DISPLAYED_NAMES]
    assert [cell.text for cell in page.iter("th")][2:4] == ["low (90%)", "high (90%)"]
    assert page.find("p").text.startswith(f"Warning: {', '.join(DISPLAYED_NAMES)}: 25.0%")
    assert "mathjax_ignore" in page.get("class")


def test_names_are_sanitized_in_text():
    lines = str(build_oddly_named()).splitlines()
    assert all(map(str.isprintable, lines))
    assert all(
        line.startswith(start) for line, start in zip(lines[1:7], DISPLAYED_NAMES, strict=True)
    )
    assert len(set(map(len, lines[:7]))) == 1


@pytest.mark.parametrize("names", [ODD_NAMES, ("007", "1e3", "NA"), (1, 0.5), (None, "a"), (3, 4)])
def test_frame_preserves_names_and_values(names):
    results = {name: build_normal(index) for index, name in enumerate(names)}
    frame = build_comparison(results).to_frame(level=0.8)
    assert list(map(repr, frame["policy"].tolist())) == list(map(repr, names))
    expected = [(result.estimate, *result.interval(0.8)) for result in results.values()]
    np.testing.assert_array_equal(frame[["estimate", "low", "high"]], expected)


def test_failed_batched_and_traced_results_display_their_state():
    assert "The fit diverged" in str(build_failed())
    assert "The fit diverged" in build_failed()._repr_html_()
    assert (str(build_batch()), build_batch()._repr_html_()) == (
        "Bootstrap(<batch of shape (2,)>)",
        None,
    )
    assert build_batch().to_frame()["estimate"].tolist() == [1, 2]
    texts = []
    jax.eval_shape(lambda result: texts.append(str(result)), build_normal())
    assert texts == ["Bootstrap(<traced>)"]


@pytest.mark.parametrize(
    ("value", "width", "text"),
    [
        (-20.2437, 1.3, "-20.24"),
        (0.004612, 0.002, "0.00461"),
        (1234567.8, 5000, "1,234,568"),
        (3.0, 0, "3.000"),
        (2.5e-12, 1e-13, "2.5e-12"),
        (np.nan, np.nan, "nan"),
    ],
)
def test_precision_follows_the_interval_width(value, width, text):
    assert make_number_formatter(value, width)(value) == text
