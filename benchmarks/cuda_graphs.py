"""Replays PyTorch functions as CUDA graphs. Without a GPU they are called directly."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import torch

from graphdst_jax.utils.buffers import PackedTree

_WARM_UP_CALLS = 2  # compilation, autotuning and the optimiser's state must precede the capture


class GraphRunner:
    """One CUDA graph for each key and input layout. A call's outputs are valid until an earlier capture is replayed."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, torch.Tensor, Any]] = {}
        self._memory_pool = torch.cuda.graph_pool_handle() if torch.cuda.is_available() else None

    def run_function(self, function: Callable[[Any], Any], inputs: PackedTree, key: Hashable = None) -> Any:
        """`function` of the unpacked `inputs`, as int64 and boolean tensors."""

        def call_with_buffer(buffer: torch.Tensor) -> Any:
            # Copies, because compiled kernels assume aligned inputs.
            return function(
                jax.tree.map(torch.clone, PackedTree(buffer.long(), inputs.structure, inputs.leaves).unpack_tree())
            )

        host_buffer = torch.from_numpy(inputs.buffer)
        if self._memory_pool is None:
            return call_with_buffer(host_buffer)
        key = key, inputs.leaves
        if key not in self._graphs:
            self._graphs[key] = self._capture_graph(call_with_buffer, host_buffer.cuda())
        graph, buffer, outputs = self._graphs[key]
        buffer.copy_(host_buffer.pin_memory(), non_blocking=True)
        graph.replay()
        return outputs

    def _capture_graph(self, call: Callable, buffer: torch.Tensor) -> tuple[torch.cuda.CUDAGraph, torch.Tensor, Any]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                call(buffer)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, pool=self._memory_pool, capture_error_mode="thread_local"):
            outputs = call(buffer)
        return graph, buffer, outputs
