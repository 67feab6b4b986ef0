"""The plots of results show the results' values."""

import io
from xml.etree import ElementTree

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from jaxfqe import plots
from jaxfqe.models import ModelCheck
from tests.plots.results import (
    NOISE,
    ODD_NAMES,
    build_batch,
    build_comparison,
    build_failed,
    build_normal,
    build_oddly_named,
    build_unsupported,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def get_bar_heights(ax):
    return np.array([bar.get_height() for bar in ax.containers[0]])


def get_intervals(ax):
    """Return the row and the two bounds [rows, 3] of each interval."""
    lines = [line for collection in ax.collections for line in collection.get_segments()]
    return np.array(sorted((line[0, 1], *line[:, 0]) for line in lines))


@pytest.mark.quick
def test_the_distribution_shows_every_replicate_the_interval_and_the_truth():
    ax = plots.distribution(build_normal(), 0.8, "percentile", truth=20)
    assert get_bar_heights(ax).sum() == 1000
    assert [line.get_xdata()[0] for line in ax.lines] == [10, 20]
    band = ax.patches[-1].get_bbox().intervalx
    np.testing.assert_allclose(band, [10 - 1.2816, 10 + 1.2816], atol=0.01)
    assert get_texts(ax.get_legend().texts)[1] == "80% interval 8.72 to 11.28"
    assert ax.get_xlim()[1] > 20


def test_replicates_that_are_not_drawn_are_counted():
    replicates = np.concatenate([10 + NOISE, [np.nan] * 3, [1e9, np.inf]]).astype(np.float32)
    ax = plots.distribution(build_normal(replicates=replicates), method="percentile")
    assert get_bar_heights(ax).sum() == 1000
    assert "Failed refits: 3. Refits off the axis: 2" in ax.get_xlabel()
    assert ax.get_xlim()[1] < 20


@pytest.mark.parametrize("num_levels", [1, 2, 7, 40, 130])
@pytest.mark.parametrize("offset", [0, -3, 1e3])
def test_evenly_spread_replicates_on_a_lattice_show_no_aliasing(num_levels, offset):
    replicates = (offset + np.repeat(np.arange(num_levels), 20) / 200).astype(np.float32)
    result = build_normal(np.median(replicates), replicates=replicates)
    bars = get_bar_heights(plots.distribution(result, method="percentile"))
    assert bars.sum() == len(replicates)
    assert len(set(bars[bars > 0][:-1])) <= 1  # the last bin may be partly filled


@pytest.mark.quick
def test_the_forest_has_a_row_for_each_policy_and_marks_warnings_and_failures():
    results = {
        "valid": build_normal(10),
        "warned": build_unsupported(12),
        "diverged": build_failed(),
    }
    ax = plots.forest(build_comparison(results, build_normal(7)), 0.8)
    assert get_texts(ax.get_yticklabels()) == list(results)
    expected = [(0, *results["valid"].interval(0.8)), (1, *results["warned"].interval(0.8))]
    np.testing.assert_allclose(get_intervals(ax), expected)
    logged, valid, warned = ax.lines
    assert [line.get_xdata()[0] for line in ax.lines] == [7, 10, 12]
    assert warned.get_markerfacecolor() == "white" != valid.get_markerfacecolor()
    assert logged.get_label() == "Logged return"
    assert get_texts(ax.texts)[2] == "failed"


def test_differences_are_paired():
    ax = plots.forest(
        build_comparison({"old": build_normal(10), "new": build_normal(12)}), baseline="old"
    )
    assert get_texts(ax.get_yticklabels()) == ["new"]
    np.testing.assert_allclose(get_intervals(ax), [(0, 2, 2)], atol=1e-5)  # their noise is the same
    assert ax.get_xlabel() == "Difference from old"


def test_support_splits_the_steps_and_marks_missing_diagnostics():
    ax = plots.support(
        {"unsupported": build_unsupported(), "other": build_normal(), "diverged": build_failed()}
    )
    bars = [(bar.get_x(), bar.get_width()) for bar in ax.patches]
    assert bars == [(0, 25), (25, 12.5), (37.5, 62.5)]
    assert get_texts(ax.texts) == [
        "worth 1,234 transitions",
        "not measured by this model",
        "failed",
    ]


def test_influence_names_the_episodes_and_their_variance_fractions():
    ax = plots.influence(build_normal(), 3)
    assert get_texts(ax.get_yticklabels()) == list(ODD_NAMES[:3])
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], [0.6, -0.4, -0.2], 1e-6)
    assert get_texts(ax.texts) == ["36.0% of variance", "16.0% of variance", "4.0% of variance"]


@pytest.mark.parametrize("plot", [plots.distribution, plots.forest, plots.support, plots.influence])
def test_given_axes_are_used_and_no_pyplot_figure_is_created(plot):
    ax = Figure().subplots()
    assert plot(build_unsupported(), ax=ax) is ax
    assert ax.has_data()
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    "result", [build_oddly_named(), build_unsupported()], ids=["policies", "episodes"]
)
def test_a_summary_shows_names_verbatim_and_fits_its_figure(result):
    figure, svg_file = plots.summary(result, figure=Figure()), io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg_file, format="svg")
    svg_texts = list(ElementTree.fromstring(svg_file.getvalue()).itertext())
    assert {*map(str, ODD_NAMES[:5]), "two lines [2J"} <= set(svg_texts)
    assert any("25.0% of the policy's steps" in text for text in svg_texts)
    box = figure.get_tightbbox()
    assert (box.min >= 0).all()
    assert (box.max <= figure.get_size_inches()).all()


def test_long_names_stay_distinct_and_do_not_shrink_the_axes():
    names = [f"{'run-' * 10}{seed}{'-final' * 10}" for seed in (1, 2)]
    ax = plots.forest(
        build_comparison(
            dict(zip(names, [build_normal(), build_unsupported()], strict=True)), build_normal()
        )
    )
    assert get_texts(ax.get_yticklabels()) == names
    ax.figure.draw_without_rendering()
    assert ax.bbox.width > 3 * ax.figure.dpi
    assert ax.get_legend().get_window_extent().x1 < ax.figure.bbox.x1


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.distribution(build_oddly_named()), r"Pass `comparison\[name\]`"),
        (lambda: plots.distribution(build_failed()), "the fit failed. The fit diverged"),
        (lambda: plots.distribution(build_batch()), r"batch of shape \(2,\)"),
        (lambda: plots.distribution(build_normal(), 90), "level is 90"),
        (lambda: jax.jit(plots.influence)(build_normal()), "plot it outside"),
        (lambda: plots.influence(build_normal(), 0), "count is 0"),
        (lambda: plots.forest({}), "no results"),
        (lambda: plots.forest({"a": build_normal()}, baseline="a"), "result of `compare`"),
    ],
)
def test_errors_name_the_invalid_argument_and_create_no_figure(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
    assert not pyplot.get_fignums()


def test_checks_show_each_bias_beside_the_interval():
    checks = {"step": ModelCheck(3.0, 5.0, True), "drift": ModelCheck(-0.25, 1.0, False)}
    result = build_normal(checks=checks)
    ax = plots.checks({"a": result, "b": build_normal()}, method="percentile")
    biases = {line.get_label(): line.get_xdata()[0] for line in ax.lines[:-1]}
    assert biases == {"Step": 3.0, "Drift": -0.25}
    (band,) = ax.patches
    assert (band.get_x(), band.get_width()) == pytest.approx((-1.645, 3.29), abs=0.02)
    assert [text.get_text() for text in ax.texts] == ["failed: step", "no check applies"]
    assert plots.summary(result).axes[-1].get_xlabel() == ax.get_xlabel()


def test_curves_start_at_zero_and_keep_the_names():
    names = ODD_NAMES[:3]
    comparisons = {
        step: build_comparison(
            {name: build_normal(step * index) for index, name in enumerate(names)}
        )
        for step in (1, 4)
    }
    ax = plots.curves(comparisons)
    ax.figure.canvas.draw()
    assert ax.lines[2].get_xydata().tolist() == [[0, 0], [1, 2], [4, 8]]
    assert tuple(text.get_text() for text in ax.get_legend().get_texts()) == names
    with pytest.raises(ValueError, match="Pass a result of `compare_by_step`"):
        plots.curves(comparisons[1])
