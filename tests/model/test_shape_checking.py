import numpy as np
import pytest

from graphdst_jax.model.fusion import gather_slot_states


def test_shape_annotations_are_checked_at_run_time():
    hidden = np.zeros((2, 5, 4), np.float32)
    assert gather_slot_states(hidden, np.zeros((2, 3), int)).shape == (2, 3, 4)
    with pytest.raises(TypeError, match="positions"):
        gather_slot_states(hidden, np.zeros((1, 3), int))  # it would broadcast over the turns
