"""The device programs of inference: their parameters, their input buffer and their tracing."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Traced
from jaxtyping import Int

from graphdst_jax.arrays import IGNORED, BatchCapacity, ForcedOutputs
from graphdst_jax.features.batching import collate_inputs, resize_axis
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.features.layout import TokenisedTurns, create_empty_turns
from graphdst_jax.inference.engine import SEARCH_WIDTH
from graphdst_jax.model import GraphDST, Numerics, get_parameter_shapes
from graphdst_jax.model.bert import join_all_projections
from graphdst_jax.model.parameters import (
    is_encoder_kernel,
    is_low_precision_operand,
)
from graphdst_jax.model.prediction import predict_batch, search_values
from graphdst_jax.runtime.devices import Hardware
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.buffers import PackedTree, pack_tree, pack_trees
from graphdst_jax.utils.trees import Params, flatten_params, unflatten_params

_AXIS = "data"


class InferenceProgram:
    """`predict_batch` on every device of `hardware`, each with its own batch, from one buffer to one buffer."""

    def __init__(self, spec: ModelSpec, numerics: Numerics, hardware: Hardware) -> None:
        self._model, self._graphs = GraphDST(spec, numerics), GraphBuilder(spec)
        self._mesh = Mesh(hardware.devices, (_AXIS,))
        self._jitted, self._jitted_search = _jit_programs(tuple(hardware.compiler_options.items()))
        self.replicated = NamedSharding(self._mesh, PartitionSpec())

    def prepare_params(self, params: Params) -> Params:
        """Do once, on the host, what each call would repeat: cast, join and transpose the matrices."""
        tensors, dtype = flatten_params(params), jnp.dtype(self._model.numerics.dtype)
        cast = {path: tensors[path].astype(dtype, copy=False) for path in tensors if is_low_precision_operand(path)}
        params = unflatten_params(tensors | cast)
        return _transpose_kernels(params | {"bert": join_all_projections(params["bert"])})

    def pack_inputs(
        self,
        turns: TokenisedTurns,
        forced: ForcedOutputs,
        capacity: BatchCapacity,
        rows_by_device: list[Int[np.ndarray, "row"]],
    ) -> PackedTree:
        """Collate each device's rows of `turns` and `forced`."""
        return pack_trees([
            (
                collate_inputs(turns.take(rows), self._graphs, capacity),
                ForcedOutputs(*(resize_axis(column[rows], capacity.turns, IGNORED) for column in forced)),
            )
            for rows in rows_by_device
        ])  # fmt: skip

    def trace_prediction(self, capacity: BatchCapacity) -> Traced:
        """Trace the program for `capacity`. It takes prepared parameters and packed inputs."""
        turns = create_empty_turns(0, capacity.length, len(self._model.spec.schema.slots))
        forced, no_rows = ForcedOutputs(turns.slot_positions, turns.slot_positions), np.arange(0)
        inputs = self.pack_inputs(turns, forced, capacity, [no_rows] * self._mesh.size)
        return self._jitted.trace(
            self._model,
            self._mesh,
            capacity.updates,
            _describe_arrays(self._param_shapes, self.replicated),
            _describe_arrays(inputs, NamedSharding(self._mesh, PartitionSpec(_AXIS))),
        )

    def pack_search(
        self, turn: TokenisedTurns, slot: int, choices: Int[np.ndarray, "candidate step"], capacity: BatchCapacity
    ) -> PackedTree:
        """Collate the arguments of `search_values`. Rows of padding end at once."""
        choices = resize_axis(choices.astype(np.int32), SEARCH_WIDTH, self._model.spec.eos_id)
        return pack_tree((collate_inputs(turn, self._graphs, capacity), np.array(slot, np.int32), choices))

    def trace_search(self, capacity: BatchCapacity) -> Traced:
        """Trace `search_values` for `capacity`."""
        spec = self._model.spec
        turn = create_empty_turns(0, capacity.length, len(spec.schema.slots))
        inputs = self.pack_search(turn, 0, np.zeros((0, spec.decoding_steps), int), capacity)
        return self._jitted_search.trace(self._model, *_describe_arrays((self._param_shapes, inputs), self.replicated))

    @functools.cached_property
    def _param_shapes(self) -> Params:
        return jax.eval_shape(self.prepare_params, get_parameter_shapes(self._model.spec))


def _transpose_kernels(params: Params) -> Params:
    """A CPU packs [output, input] matrices faster. Transposing them back inside the program costs nothing."""
    return unflatten_params(
        {path: array.T if is_encoder_kernel(path) else array for path, array in flatten_params(params).items()}
    )


def _describe_arrays(tree: Any, sharding: NamedSharding) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), tree)


@functools.cache
def _jit_programs(compiler_options: tuple[tuple[str, Any], ...]) -> tuple[Any, Any]:
    """The same jitted functions for all engines, so that they share JAX's caches."""
    jit = functools.partial(jax.jit, compiler_options=dict(compiler_options))
    return jit(predict_packed, static_argnums=(0, 1, 2)), jit(search_packed, static_argnums=0)


def search_packed(model: GraphDST, params: Params, inputs: PackedTree) -> PackedTree:
    """`search_values`, from one buffer to one buffer."""
    return pack_tree(search_values(model, _transpose_kernels(params), *inputs.unpack_tree()))


def predict_packed(model: GraphDST, mesh: Mesh, update_capacity: int, params: Params, inputs: PackedTree) -> PackedTree:
    """Map `predict_batch` over the devices of `mesh`."""

    def predict_on_device(params: Params, inputs: PackedTree) -> PackedTree:
        batch, forced = jax.tree.map(lambda buffer: buffer[0], inputs).unpack_tree()
        predictions = predict_batch(model, _transpose_kernels(params), batch, forced, update_capacity)
        return jax.tree.map(lambda buffer: buffer[None], pack_tree(predictions))

    specs = PartitionSpec(), PartitionSpec(_AXIS)
    return jax.shard_map(predict_on_device, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)(
        params, inputs
    )
