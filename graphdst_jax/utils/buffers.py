"""A tree of small arrays as one int32 buffer, so that it takes one transfer between host and device."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Int32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree:
    """The leaves of a tree, flattened and concatenated. Leading axes of the buffer carry over to the leaves."""

    buffer: Int32[Any, "*batch word"]
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(metadata={"static": True})

    def unpack_tree(self) -> Any:
        """Rebuild the tree, from a NumPy or a JAX buffer."""
        arrays, start = [], 0
        for shape, dtype in self.leaves:
            words = self.buffer[..., start : start + math.prod(shape)]
            start += words.shape[-1]
            words = words.reshape((*self.buffer.shape[:-1], *shape))
            arrays.append(words != 0 if dtype == np.bool_ else words if dtype == np.int32 else words.view(dtype))
        return jax.tree.unflatten(self.structure, arrays)


def pack_tree(tree: Any) -> PackedTree:
    """Pack a tree of NumPy arrays or of JAX arrays. Leaves must be boolean, int32 or float32."""
    arrays, structure = jax.tree.flatten(tree)
    words = [(array.astype(np.int32) if array.dtype == np.bool_ else array.view(np.int32)).ravel() for array in arrays]
    buffer = words[0].__array_namespace__().concat(words)
    return PackedTree(buffer, structure, tuple((array.shape, array.dtype) for array in arrays))


def pack_trees(trees: list[Any]) -> PackedTree:
    """Pack NumPy trees of one structure, stacked on a leading axis."""
    packed = [pack_tree(tree) for tree in trees]
    return dataclasses.replace(packed[0], buffer=np.stack([item.buffer for item in packed]))
