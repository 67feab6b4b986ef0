import dataclasses

import jax
import numpy as np
import pytest

from jaxfqe._core.pytree import partition


@dataclasses.dataclass
class Settings:
    scale: np.ndarray


@pytest.mark.quick
def test_unhashable_leaves_select_a_program_by_identity():
    traced = []

    @jax.jit
    def multiply(partitioned):
        settings, factor = partitioned.combine()
        traced.append(settings)
        return settings.scale * factor

    first, second = Settings(np.float32([1, 2])), Settings(np.float32([3, 4]))
    results = [multiply(partition((each, np.float32(2)))) for each in (first, second, first)]
    np.testing.assert_array_equal(results, [[2, 4], [6, 8], [2, 4]])
    assert list(map(id, traced)) == [id(first), id(second)]
