"""A model's intermediate results and gradients by name, and the differences between two sets of them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from graphdst_jax.arrays import Batch
from graphdst_jax.data.corpus import Corpus
from graphdst_jax.features.batching import round_up
from graphdst_jax.features.examples import build_examples, compute_min_capacity, make_batch
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.model import GraphDST, Numerics, apply
from graphdst_jax.model.losses import mean_losses
from graphdst_jax.spec import ModelSpec
from graphdst_jax.utils.trees import Params, Tensors
from graphdst_jax.weights.bundle import Model
from graphdst_jax.weights.torch_names import to_torch

TOLERANCE = 1e-4  # absolute up to magnitude 1, and relative beyond it, where float32 has no such resolution
SAMPLE_TURNS = 8
_SAMPLED_DIALOGUES = 64

Stages = dict[str, Tensors]  # in the order in which they are computed


def sample_batch(model: Model, corpus: Corpus, split: str) -> Batch:
    """Turns that exercise everything: from no graph to the largest, with updates where there are any."""
    dialogues = corpus.normalise_for(model.spec.schema.normaliser).split(split)[:_SAMPLED_DIALOGUES]
    examples = build_examples(dialogues, Featuriser(model.spec, model.vocabulary))
    rows = np.flatnonzero(examples.value_rows.any(axis=1))
    if not examples.turns.filled[rows].any():
        rows = np.arange(len(examples.domains))
    rows = rows[examples.turns.filled[rows].sum(axis=1).argsort(kind="stable")]
    spread = np.unique(np.linspace(0, len(rows) - 1, SAMPLE_TURNS).round().astype(int))
    examples, graphs = examples.take(rows[spread]), GraphBuilder(model.spec)
    capacity = compute_min_capacity(examples, graphs)
    length = min(round_up(capacity.length, 8), model.spec.options.max_length)  # cuDNN's attention takes no odd length
    return make_batch(examples, graphs, capacity._replace(length=length))


def compute_jax_stages(model: Model, batch: Batch, numerics: Numerics) -> Stages:
    """Run the JAX model forward and backward on `batch`."""
    spec = model.spec

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def compute_gradients(params: Params, batch: Batch) -> tuple[jax.Array, Any]:
        outputs = apply(spec, params, batch, numerics=numerics)
        losses = jax.numpy.stack(mean_losses(outputs, batch.targets)[:3])
        distributions = GraphDST(spec, numerics).apply(
            {"params": params},
            outputs.encoded.encoder_output,
            batch.targets,
            method=GraphDST.compute_value_distributions,
        )
        return losses.sum(), (outputs.encoded, distributions, losses)

    gradients, (encoded, distributions, losses) = jax.device_get(compute_gradients(model.params, batch))
    graphs = [(fused.nodes, fused.context) for fused in encoded.fusions]
    logits = encoded.operation_logits, encoded.domain_logits
    return dict(
        name_stages(spec, batch, encoded.hidden_states, graphs, logits, distributions, losses, to_torch(gradients))
    )


def name_stages(
    spec: ModelSpec,
    batch: Batch,
    hidden_states: Sequence[np.ndarray],
    graphs: Sequence[tuple[np.ndarray, np.ndarray]],
    logits: tuple[np.ndarray, np.ndarray | None],
    distributions: np.ndarray,
    losses: np.ndarray,
    gradients: Tensors,
) -> Iterator[tuple[str, Tensors]]:
    """Either framework's results as stages, without their padding."""
    tokens = batch.inputs.attention_mask
    yield "embeddings", {"": hidden_states[0][tokens]}
    by_block = dict(zip(spec.graph_blocks, graphs, strict=True))
    for block, hidden in enumerate(hidden_states[1:]):
        if block in by_block:
            nodes, context = by_block[block]
            suffix = f" in block {block + 1}" if len(graphs) > 1 else ""
            yield f"graph nodes{suffix}", {"": nodes}
            yield f"fusion{suffix}", {"": context[tokens]}
        yield f"block {block + 1}", {"": hidden[tokens]}
    yield "operation logits", {"": logits[0]}
    if logits[1] is not None:
        yield "domain logits", {"": logits[1]}
    steps = np.arange(distributions.shape[1]) < batch.targets.value_lengths[:, None]
    yield "value distributions", {"": distributions[steps]}
    yield "losses", {"": losses}
    yield "gradients", gradients


def compare_stages(actual: Stages, expected: Stages) -> list[dict[str, Any]]:
    """For each stage, the largest absolute and relative difference, and whether it is within TOLERANCE."""
    return [{"stage": stage} | _compare_stage(actual[stage], expected[stage]) for stage in actual]


def _compare_stage(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The relative figure is against the stage's largest magnitude: many single numbers are rounding noise."""
    gaps = np.array([np.abs(actual[name] - expected[name]).max(initial=0) for name in expected], float)
    sizes = np.array([np.abs(array).max(initial=0) for array in expected.values()], float)
    return {
        "absolute": float(gaps.max()),
        "relative": float(gaps.max() / (sizes.max() or 1)),
        "passed": bool((gaps <= TOLERANCE * np.maximum(sizes, 1)).all()),
    }
