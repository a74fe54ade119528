"""One optimiser step, as a pure per-device function, and its compiled data-parallel form."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int, UInt32

from graphdst_jax.arrays import Batch
from graphdst_jax.config import LossWeights
from graphdst_jax.model import Numerics, apply
from graphdst_jax.model.losses import Losses, count_loss_terms, mean_losses
from graphdst_jax.runtime.devices import Hardware
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.buffers import PackedTree
from graphdst_jax.utils.trees import Params, exclude_params, merge_params

AXIS = "data"


class TrainState(NamedTuple):
    """All that a step reads and updates. Checkpoints store these field names."""

    step: Int[Array, ""]
    key: UInt32[Array, "2"]
    params: Params
    optimiser: optax.OptState


def initial_state(
    params: Params, optimiser: optax.GradientTransformation, seed: int, frozen: Collection[str] = ()
) -> TrainState:
    """The state at step 0. The parameters at the `frozen` paths get no optimiser state."""
    key = jax.random.PRNGKey(seed)
    return TrainState(jnp.zeros((), jnp.int32), key, params, optimiser.init(exclude_params(params, frozen)))


def train_step(
    state: TrainState,
    batch: Batch,
    *,
    spec: ModelSpec,
    optimiser: optax.GradientTransformation,
    weights: LossWeights = LossWeights(),
    numerics: Numerics = Numerics(),
    axis_name: str | None = None,
    frozen: Collection[str] = (),
) -> tuple[TrainState, Losses]:
    """Take one optimiser step, and return the new state and the mean losses.

    Args:
        state: From `initial_state`.
        batch: Every array has a leading axis of micro-batches, whose gradients are accumulated.
        spec: The architecture.
        optimiser: The one that `state` was built with.
        weights: Of the losses.
        numerics: The dtype and attention kernel.
        axis_name: A mapped axis over which losses and gradients are summed. Padding turns add nothing.
        frozen: Paths that are not differentiated; blocks that hold only these get no backward pass.
    """
    across_devices = functools.partial(jax.lax.psum, axis_name=axis_name) if axis_name else lambda tree: tree
    counts = across_devices(count_loss_terms(batch.targets))
    micro_batches = len(batch.inputs.input_ids)
    first = micro_batches * jax.lax.axis_index(axis_name) if axis_name else 0
    step_key = jax.random.fold_in(state.key, state.step)
    trained = exclude_params(state.params, frozen)

    def compute_gradients(index: Array | int) -> tuple[Params, Losses]:
        micro = jax.tree.map(lambda array: jnp.asarray(array)[index], batch)

        def compute_loss(trained: Params) -> tuple[Array, Losses]:
            params = merge_params(state.params, trained)
            outputs = apply(spec, params, micro, jax.random.fold_in(step_key, first + index), numerics)
            losses = mean_losses(outputs, micro.targets, counts)
            return losses.compute_total_loss(weights), losses

        return jax.grad(compute_loss, has_aux=True)(trained)

    if micro_batches == 1:
        totals = compute_gradients(0)
    else:
        zeros = jax.tree.map(jnp.zeros_like, (trained, counts))
        totals = jax.lax.fori_loop(
            0, micro_batches, lambda i, sums: jax.tree.map(jnp.add, sums, compute_gradients(i)), zeros
        )
    grads, losses = across_devices(totals)
    updates, optimiser_state = optimiser.update(grads, state.optimiser, trained)
    params = merge_params(state.params, optax.apply_updates(trained, updates))
    return TrainState(state.step + 1, state.key, params, optimiser_state), losses


class DataParallel:
    """All devices of all hosts as one mesh axis: the state is replicated, and micro-batches are sharded."""

    def __init__(self, hardware: Hardware) -> None:
        self._compiler_options = hardware.training_compiler_options
        self.mesh = Mesh(hardware.devices, (AXIS,))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.sharded = NamedSharding(self.mesh, PartitionSpec(AXIS))

    def jit_step(self, step: Callable[..., tuple[TrainState, Losses]]) -> jax.stages.Wrapped:
        """Map `step`, a `train_step` with all but `axis_name` bound, over packed batches. The state is donated."""

        def train_step_packed(state: TrainState, batch: PackedTree) -> tuple[TrainState, Losses]:
            # Even over one device, a sum along the axis would copy every gradient.
            return step(state, batch.unpack_tree(), axis_name=AXIS if self.mesh.size > 1 else None)

        specs = PartitionSpec(), PartitionSpec(AXIS)
        mapped = jax.shard_map(train_step_packed, mesh=self.mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
        return jax.jit(mapped, donate_argnums=0, compiler_options=self._compiler_options)
