import jax
import numpy as np

from graphdst_jax.utils.buffers import pack_tree, pack_trees


def test_packed_tree_round_trips_on_host_and_device():
    tree = {"flag": np.array(True), "ids": np.arange(6, dtype=np.int32).reshape(2, 3), "x": np.float32([-1.5, np.inf])}
    np.testing.assert_equal(pack_tree(tree).unpack_tree(), tree)
    np.testing.assert_equal(
        jax.device_get(jax.jit(lambda p: pack_tree(p.unpack_tree()))(pack_tree(tree))).unpack_tree(), tree
    )
    np.testing.assert_equal(pack_trees([tree, tree]).unpack_tree(), jax.tree.map(lambda a: np.stack([a, a]), tree))
