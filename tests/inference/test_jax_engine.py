"""The inference program against the PyTorch reference's loops."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

pytest.importorskip("torch")

from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.model import Numerics
from graphdst_jax.reference.engine import TorchEngine
from graphdst_jax.reference.model import from_model
from tests.helpers import build_random_model, build_training_examples, build_unforced_outputs


@pytest.mark.parametrize("carry_decoder_state", [False, True])
def test_predictions_equal_the_references_for_any_number_of_updates(carry_decoder_state):
    model = build_random_model()
    model = dataclasses.replace(
        model, spec=msgspec.structs.replace(model.spec, carry_decoder_state=carry_decoder_state)
    )
    model.params["decoder"]["gate"]["bias"][:] = 4
    turns = build_training_examples(model).turns.take(np.arange(19))
    forced, update = build_unforced_outputs(turns), model.spec.operations.index("update")
    forced.operations[:6] = update  # more updates than one chunk holds
    forced.operations[6:9] = model.spec.operations.index("carryover")
    actual = JaxEngine(model.spec, model.params, Numerics(), minimal=True).submit_turns(turns, forced)()
    expected = TorchEngine(from_model(model)).submit_turns(turns, forced)()

    np.testing.assert_equal(actual.operations, expected.operations)
    np.testing.assert_allclose(actual.confidences, expected.confidences, rtol=1e-3)
    is_eos = expected.value_ids == model.spec.eos_id
    is_defined = (expected.operations == update)[..., None] & (is_eos.cumsum(axis=-1) == is_eos)
    np.testing.assert_equal(actual.value_ids[is_defined], expected.value_ids[is_defined])
    np.testing.assert_equal(actual.copied_from[is_defined], expected.copied_from[is_defined])
    assert len(np.unique(expected.value_ids[is_defined])) > 3


@pytest.mark.parametrize("fused_attention", [False, True])
def test_only_programs_without_cudnn_attention_run_concurrently(fused_attention):
    spec, barrier = build_random_model().spec, threading.Barrier(2, timeout=0.2 if fused_attention else 60)
    engines = [JaxEngine(spec, None, Numerics(fused_attention=fused_attention)) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(engine._run_program, lambda *_: barrier.wait(), None) for engine in engines]
    errors = [type(future.exception()) for future in futures]
    assert errors == [threading.BrokenBarrierError if fused_attention else type(None)] * 2
