import jax
import numpy as np
import pytest

from graphdst_jax import Tracker
from graphdst_jax.evaluation.evaluate import evaluate
from graphdst_jax.model import apply
from tests.helpers import CORPUS, build_batch, build_random_model


@pytest.mark.parametrize("graph", ["{}", "{fuse: active_domain, query: slot}"])
def test_graph_views_equal_model_gates_and_attention(graph):
    model = build_random_model(f"model.graph={graph}")
    schema = model.spec.schema
    tracked = evaluate(Tracker(model, "float32").predictor, CORPUS, "train", ["state", "operation"]).tracked
    turns = [turn for dialogue in tracked for turn in dialogue][:24]
    encoded = jax.device_get(
        jax.jit(apply, static_argnums=0)(model.spec, model.params, build_batch(model, range(24)))
    ).encoded
    for turn, gates, attention in zip(turns, encoded.fusions[-1].gates, encoded.graph_attention, strict=True):
        assert turn.graph.gates == pytest.approx(
            {schema.slots[j]: gates[j] for j in np.flatnonzero(gates < 1)}, abs=1e-4
        )
        updated = [schema.slot_index[slot] for slot, change in turn.changes.items() if change.operation == "update"]
        weights = attention[updated if updated and len(attention) > 1 else slice(None)].mean(axis=0)
        nodes = {node: weight for node, weight in zip([*schema.domains, *schema.slots], weights, strict=True) if weight}
        assert turn.graph.domain_attention | turn.graph.slot_attention == pytest.approx(nodes, abs=1e-4)
    assert any(len(turn.graph.domain_attention) > 1 for turn in turns)
