"""B-splines against SciPy's."""

import jax
import numpy as np
import pytest
from scipy.interpolate import BSpline

from jaxfqe.features.splines import SplineBasis

PADDED_SIZE = 12
evaluate_basis = jax.jit(jax.vmap(SplineBasis.__call__, (None, 0)))


def build_basis(columns, size, tensor=True):
    sorted_columns = np.sort(np.float32(columns), 1)
    return SplineBasis.from_quantiles(
        sorted_columns, sorted_columns.shape[1], size, PADDED_SIZE, tensor
    )


def compute_scipy_design(sample, size, points):
    degree = min(size - 1, 3)
    knots = np.pad(np.quantile(sample, np.linspace(0, 1, size - degree + 1)), degree, "edge")
    design = BSpline.design_matrix(points.clip(knots[0], knots[-1]), knots, degree).toarray()
    return np.pad(design, ((0, 0), (0, PADDED_SIZE - size)))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 12])
def test_splines_match_scipy_and_are_constant_beyond_the_range(size):
    sample = np.random.default_rng(size).normal(size=50)
    points = np.append(sample[:46], [sample.min(), sample.max(), -9, 9])
    actual = evaluate_basis(build_basis([sample], size), points[:, None])
    np.testing.assert_allclose(actual, compute_scipy_design(sample, size, points), atol=1e-5)


@pytest.mark.quick
def test_tensor_and_additive_forms():
    columns = np.random.default_rng(0).random((2, 50))
    first, second = (compute_scipy_design(column, 6, column) for column in columns)
    tensor = np.einsum("ni,nj->nij", first, second).reshape(50, -1)
    np.testing.assert_allclose(
        evaluate_basis(build_basis(columns, 6), columns.T), tensor, atol=1e-5
    )
    additive = evaluate_basis(build_basis(columns, 6, tensor=False), columns.T)
    np.testing.assert_allclose(additive, np.hstack([first, second]), atol=1e-5)


@pytest.mark.parametrize("num_levels", [1, 2, 3, 5])
def test_tied_knots_separate_the_levels_of_a_discrete_column(num_levels):
    column = np.arange(50.0) % num_levels
    values = np.asarray(evaluate_basis(build_basis([column], PADDED_SIZE), column[:, None]))
    np.testing.assert_allclose(values.sum(1), 1, 1e-6)
    assert values.min() >= -1e-6
    assert np.linalg.matrix_rank(values) == num_levels
