"""Results with known values, built without a fit."""

import dataclasses

import jax
import numpy as np
from scipy.stats import norm

import jaxfqe as fqe
from jaxfqe.labels import Labels
from jaxfqe.models import Diagnostics
from tests.io.saved import samples

ODD_NAMES = (r"$5 to $10\x", "<b>&amp;</b>", "_hidden", "007", 0.125, "two\nlines\x1b[2J")
NOISE = norm.ppf((np.arange(1000) + 0.5) / 1000).astype(np.float32)
INFLUENCE = np.array([0.6, -0.4, -0.2] + [0.1, -0.1] * 22, np.float32)  # its squares sum to 1
_DRAWS = fqe.load(samples.get_fixture_path("results"))["bootstrap"].draws


def build_normal(estimate=10.0, **changes):
    """Build a result whose replicates are normal around `estimate`, with a standard error of 1."""
    num_episodes = np.int32(len(INFLUENCE))
    result = fqe.Bootstrap(
        estimate=np.float32(estimate),
        replicates=np.float32(estimate) + NOISE,
        influence=INFLUENCE,
        diagnostics=Diagnostics(),
        status=np.int32(0),
        num_episodes=num_episodes,
        draws=dataclasses.replace(_DRAWS, num_units=num_episodes, cluster=None),
        labels=Labels(episodes=np.array([*ODD_NAMES, *range(6, num_episodes)], object)),
    )
    return dataclasses.replace(result, **changes)


def build_unsupported(estimate=10.0):
    diagnostics = Diagnostics(unseen_share=0.25, thin_share=0.125, effective_sample_size=1234.0)
    return build_normal(estimate, diagnostics=diagnostics)


def build_failed():
    return build_normal(np.nan, status=np.int32(fqe.Status.DIVERGED))


def build_batch():
    return jax.tree.map(lambda *leaves: np.stack(leaves), build_normal(1), build_normal(2))


def build_comparison(results, logged=None):
    return fqe.Comparison(tuple(results.values()), logged, tuple(results))


def build_oddly_named():
    return build_comparison(
        {name: build_unsupported(index) for index, name in enumerate(ODD_NAMES)}
    )
