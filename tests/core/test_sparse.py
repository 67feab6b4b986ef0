import jax
import numpy as np
import pytest

from jaxfqe._linalg.sparse import DenseMatrix, SparseMatrix, build_matrix, build_sorted_matrix


def draw_entries(shape, num_entries):
    """Return unsorted entries with duplicates, and their dense matrix. Row 1 has half of them."""
    rng = np.random.default_rng(0)
    row, column = (rng.integers(size, size=num_entries, dtype=np.int32) for size in shape)
    row[::2] = 1
    # Small integers make every float32 sum exact.
    value, is_valid = rng.integers(-3, 4, num_entries).astype("f4"), rng.random(num_entries) < 0.9
    dense = np.zeros(shape, "f4")
    np.add.at(dense, (row[is_valid], column[is_valid]), value[is_valid])
    return (row, column, value, is_valid), dense


def draw_operand(num_rows, batch_size):
    return np.random.default_rng(1).integers(-3, 4, (num_rows, batch_size)).astype("f4")


def describe_layout(matrix):
    if isinstance(matrix, DenseMatrix):
        return "dense"
    return {1: "chunked", 2: "long sums"}[len(matrix.segments)] if matrix.chunk_size else "tiled"


@pytest.mark.parametrize(
    ("shape", "num_entries", "layout"),
    [
        ((6, 8), 300, "dense"),
        ((40, 60), 300, "tiled"),
        pytest.param((300, 2000), 9000, "chunked", marks=pytest.mark.quick),
        ((50, 40_000), 60_000, "long sums"),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 16])
def test_product_and_gradient_match_numpy(shape, num_entries, layout, batch_size):
    (*entries, is_valid), dense = draw_entries(shape, num_entries)
    matrix = build_matrix(*entries, shape, is_valid)
    assert describe_layout(matrix) == layout
    operand, cotangent = draw_operand(shape[1], batch_size), draw_operand(shape[0], batch_size)

    @jax.jit
    def multiply(matrix, operand, cotangent):
        return matrix @ operand, jax.vjp(matrix.__matmul__, operand)[1](cotangent)[0]

    product, gradient = multiply(matrix, operand, cotangent)
    np.testing.assert_array_equal(product, dense @ operand)
    np.testing.assert_array_equal(gradient, dense.T @ cotangent)


@pytest.mark.parametrize(
    ("shape", "num_entries", "matrix_type"),
    [
        ((6, 40), 300, DenseMatrix),
        ((300, 2000), 9000, SparseMatrix),
        ((50, 40_000), 60_000, SparseMatrix),
    ],
)
def test_traced_entries_give_the_same_product(shape, num_entries, matrix_type):
    entries, dense = draw_entries(shape, num_entries)
    operand = draw_operand(shape[1], 16)

    @jax.jit
    def multiply(row, column, value, is_valid, operand):
        matrix = build_matrix(row, column, value, shape, is_valid)
        assert isinstance(matrix, matrix_type)
        return matrix @ operand

    np.testing.assert_array_equal(multiply(*entries, operand), dense @ operand)


@pytest.mark.parametrize("row_lengths", [[2, 0, 3, 1], [40, 0, 3, 1]], ids=["short", "long"])
def test_sorted_entries_give_the_same_product_eagerly_and_traced(row_lengths):
    num_valid, operand = sum(row_lengths), draw_operand(64, 8)
    row = np.pad(np.repeat(np.arange(4, dtype=np.int32), row_lengths), (0, 64 - num_valid))
    column, is_valid = np.arange(64, dtype=np.int32)[::-1], np.arange(64) < num_valid
    value, dense = np.arange(64, dtype="f4"), np.zeros((4, 64), "f4")
    dense[row[is_valid], column[is_valid]] = value[is_valid]

    def build_from_entries(row, column, value, is_valid):
        return build_sorted_matrix(row, column, value, (4, 64), is_valid, max(row_lengths))

    for function in (build_from_entries, jax.jit(build_from_entries)):
        matrix = function(row, column, value, is_valid)
        np.testing.assert_array_equal(
            jax.jit(SparseMatrix.__matmul__)(matrix, operand), dense @ operand
        )


@pytest.mark.parametrize("batch_size", [1, 8])
def test_sum_of_a_million_entries_is_accurate_in_float32(batch_size):
    size = 1 << 20
    column = np.arange(size, dtype=np.int32)
    matrix = build_matrix(0 * column, column, np.full(size, 0.1, "f4"), (2, size), column >= 0)
    product = jax.jit(SparseMatrix.__matmul__)(matrix, np.ones((size, batch_size), "f4"))
    np.testing.assert_allclose(product, [[0.1 * size] * batch_size, [0] * batch_size], 1e-5)
