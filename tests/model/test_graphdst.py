import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax
import pytest

from graphdst_jax.arrays import IGNORED, BatchCapacity
from graphdst_jax.model import GraphDST, Numerics, apply, get_parameter_shapes, init
from graphdst_jax.model.layers import apply_layer_norm, generate_random_bits
from graphdst_jax.model.losses import mean_losses
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.training.initialisation import initialise_params
from graphdst_jax.utils.trees import flatten_params
from tests.helpers import (
    assert_trees_close,
    build_batch,
    build_random_model,
    build_training_examples,
    find_feed_forward_products,
    iterate_equations,
)

MODEL = build_random_model()
CAPACITY = BatchCapacity(turns=12, length=72, nodes=80, edges=80, updates=24, value_tokens=64)


@functools.partial(jax.jit, static_argnames=("spec", "numerics"))
def compute_outputs_and_gradients(batch, params=MODEL.params, spec=MODEL.spec, numerics=Numerics(), key=None):
    def compute_total_loss(params):
        outputs = apply(spec, params, batch, key, numerics)
        losses = mean_losses(outputs, batch.targets)
        return sum(losses), (losses, outputs)

    gradients, (losses, outputs) = jax.grad(compute_total_loss, has_aux=True)(params)
    return losses, outputs, gradients


def test_init_and_training_initialiser_have_equal_distributions():
    spec = msgspec.structs.replace(MODEL.spec, options=msgspec.structs.replace(MODEL.spec.options, layout="spelled"))
    from_init = flatten_params(jax.jit(init, static_argnums=0)(spec, jax.random.key(0)))
    for_training = initialise_params(spec, 0, MODEL.vocabulary, {})
    assert from_init.keys() == for_training.keys()
    for path, array in [*from_init.items(), *for_training.items()]:
        mean, deviation = (1, 0) if path.endswith("scale") else (0, 0) if path.endswith("bias") else (0, 0.02)
        tolerance = 4 * deviation / array.size**0.5
        assert (array.mean(), array.std()) == pytest.approx((mean, deviation), abs=tolerance), path


def test_bert_base_matches_flax_bert_tree_and_size():
    size = msgspec.convert(
        {
            "hidden_size": 768,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "intermediate_size": 3072,
            "vocab_size": 30522,
        },
        type(MODEL.spec.bert),
    )
    shapes = flatten_params(get_parameter_shapes(msgspec.structs.replace(MODEL.spec, bert=size))["bert"])
    assert sum(shape.size for shape in shapes.values()) == 109_482_240
    assert shapes["encoder/layer/11/intermediate/dense/kernel"].shape == (768, 3072)


def test_padding_changes_no_loss_or_gradient():
    losses, _, gradients = compute_outputs_and_gradients(build_batch(MODEL, shape=CAPACITY))
    padded_losses, _, padded_gradients = compute_outputs_and_gradients(
        build_batch(MODEL, shape=BatchCapacity(15, 96, 120, 130, 40, 96))
    )
    np.testing.assert_allclose(padded_losses, losses, atol=1e-5)
    assert_trees_close(padded_gradients, gradients, 1e-5)


def test_outputs_are_independent_of_other_batch_rows():
    turn = int(
        np.flatnonzero(
            build_training_examples(MODEL).turns.filled.any(axis=1)
            & build_training_examples(MODEL).value_rows.any(axis=1)
        )[0]
    )
    alone, among = (
        compute_outputs_and_gradients(build_batch(MODEL, rows, CAPACITY))[1]
        for rows in ([turn], [*range(20, 31), turn])
    )
    np.testing.assert_allclose(alone.encoded.operation_logits[0], among.encoded.operation_logits[11], atol=1e-5)
    own, all_tokens = (
        build_batch(MODEL, rows).targets.value_lengths.sum() for rows in ([turn], [*range(20, 31), turn])
    )
    tail = among.value_log_probabilities[all_tokens - own : all_tokens]
    np.testing.assert_allclose(alone.value_log_probabilities[:own], tail, atol=1e-5)


def test_empty_graphs_and_no_updates_stay_finite():
    examples = build_training_examples(MODEL)
    no_graph, no_update = (
        np.flatnonzero(~column.any(axis=1))[:4] for column in (examples.turns.filled, examples.value_rows)
    )
    for rows in (no_graph, no_update, no_graph[:0]):
        losses, outputs, gradients = compute_outputs_and_gradients(build_batch(MODEL, rows, CAPACITY))
        assert all(np.isfinite(array).all() for array in jax.tree.leaves((losses, gradients)))
        assert (losses.value > 0) == (rows is no_graph)
        assert outputs.encoded.encoder_output.graph.any() == (rows is no_update)


def test_every_parameter_gets_a_gradient():
    gradients = flatten_params(compute_outputs_and_gradients(build_batch(MODEL, shape=CAPACITY))[2])
    assert sum(path.startswith("graph/") for path in gradients) == 9
    # A softmax ignores what is added to all of its inputs.
    assert [path for path, array in gradients.items() if abs(array).max() < 1e-7 and "key/bias" not in path] == []


def test_target_log_probabilities_equal_full_distribution():
    batch = build_batch(MODEL, shape=CAPACITY)
    outputs, real = (
        compute_outputs_and_gradients(batch)[1],
        batch.targets.target_token_indices[batch.targets.target_token_indices >= 0],
    )
    full = jax.jit(functools.partial(GraphDST(MODEL.spec).apply, method=GraphDST.compute_value_distributions))(
        {"params": MODEL.params}, outputs.encoded.encoder_output, batch.targets
    )
    np.testing.assert_allclose(full.sum(axis=-1), 1, atol=1e-5)
    at_targets = np.take_along_axis(np.asarray(full), batch.targets.values[..., None], axis=-1).ravel()[real]
    np.testing.assert_allclose(outputs.value_log_probabilities[: len(real)], np.log(at_targets), atol=1e-4)


@pytest.mark.parametrize("gate_bias", [-6, 3, 12], ids=["copying", "both", "generating"])
def test_greedy_decoding_equals_argmax_of_full_distribution(gate_bias):
    params, batch = build_random_model().params, build_batch(MODEL, shape=CAPACITY)
    params["decoder"]["gate"]["bias"][:] = gate_bias
    model, encoder_output = (
        GraphDST(MODEL.spec).bind({"params": params}),
        compute_outputs_and_gradients(batch)[1].encoded.encoder_output,
    )
    steps = np.full(CAPACITY.updates, MODEL.spec.max_value_length)
    updates = batch.targets.updates
    generated = model.build_decoder(encoder_output).decode_greedy_tokens(
        updates, encoder_output.pooled[updates.turn], steps, IGNORED, steps[0]
    )
    full = model.compute_value_distributions(encoder_output, batch.targets._replace(values=generated.ids))
    np.testing.assert_array_equal(generated.ids, full.argmax(axis=-1))
    np.testing.assert_allclose(generated.probabilities, full.max(axis=-1), atol=1e-5)


def test_rematerialisation_preserves_gradients_with_dropout():
    model = build_random_model("model={dropout: 0.2, attention_dropout: 0.2}")
    batch, key = build_batch(model, shape=CAPACITY), jax.random.key(1)
    plain, remat = (
        compute_outputs_and_gradients(batch, model.params, model.spec, Numerics(remat=remat), key)
        for remat in (False, True)
    )
    traced = compute_outputs_and_gradients.trace(batch, model.params, model.spec, Numerics(remat=True), key)
    checkpoints = [equation for equation in iterate_equations(traced.jaxpr.jaxpr) if "prevent_cse" in equation.params]
    assert any(
        inner.primitive.name == "dot_general"
        for outer in checkpoints
        for inner in iterate_equations(outer.params["jaxpr"])
    )
    assert_trees_close(remat[2], plain[2], 1e-5)
    assert abs(plain[0].value - compute_outputs_and_gradients(batch)[0].value) > 1e-3


def test_bfloat16_approximates_float32_with_bfloat16_products():
    batch, numerics = build_batch(MODEL, shape=CAPACITY), Numerics("bfloat16")
    np.testing.assert_allclose(
        compute_outputs_and_gradients(batch, numerics=numerics)[0], compute_outputs_and_gradients(batch)[0], rtol=0.02
    )
    products = find_feed_forward_products(compute_outputs_and_gradients.trace(batch, numerics=numerics))
    assert len(products) == 12
    assert {str(variable.aval.dtype) for product in products for variable in product.invars + product.outvars} == {
        "bfloat16"
    }


def test_dropout_bits_are_uniform_and_independent():
    masks = np.stack(
        [generate_random_bits(jax.random.key(seed), (256, 256)) < jnp.uint32(2**32 // 10) for seed in range(8)]
    )
    assert masks.mean() == pytest.approx(0.1, abs=0.002)
    for axis in range(3):
        for shift in (1, 2, 4):
            assert (masks & np.roll(masks, shift, axis)).mean() == pytest.approx(0.01, abs=0.001)
    assert masks.sum(axis=2).var() == pytest.approx(256 * 0.09, rel=0.15)


@pytest.mark.accelerator
def test_bfloat16_and_fused_attention_approximate_float32():
    batch = build_batch(MODEL, range(10), CAPACITY)
    losses, _, gradients = compute_outputs_and_gradients(batch)
    default = detect_hardware().choose_numerics("bfloat16")
    lowered = compute_outputs_and_gradients.lower(batch, numerics=default).as_text()
    assert ("__cudnn$fmha" in lowered) == (jax.default_backend() == "gpu")
    for numerics in (Numerics("bfloat16"), default):
        actual_losses, _, actual_gradients = compute_outputs_and_gradients(batch, numerics=numerics)
        np.testing.assert_allclose(actual_losses, losses, rtol=0.02)
        assert 0 < optax.tree.norm(optax.tree.sub(actual_gradients, gradients)) / optax.tree.norm(gradients) < 0.05


@pytest.mark.parametrize("mean", [0, 3])
def test_layer_norm_and_its_derivative_equal_flax(mean):
    class Normaliser(nn.Module):
        @nn.compact
        def __call__(self, x):
            return apply_layer_norm(self, x, 1e-12, Numerics())

    x, cotangent, scale, bias = np.random.default_rng(0).normal(size=(4, 3, 5, 16)).astype(np.float32)
    params = {"scale": scale[0, 0], "bias": bias[0, 0]}
    actual, compute_actual = jax.vjp(lambda p, x: Normaliser().apply({"params": {"LayerNorm": p}}, x), params, x + mean)
    oracle = nn.LayerNorm(1e-12, use_fast_variance=False)
    expected, compute_expected = jax.vjp(lambda p, x: oracle.apply({"params": p}, x), params, x + mean)
    for ours, theirs in zip(
        *map(jax.tree.leaves, [(actual, compute_actual(cotangent)), (expected, compute_expected(cotangent))]),
        strict=True,
    ):
        np.testing.assert_allclose(ours, theirs, atol=5e-5)
