"""Custom graph layers."""

import importlib
import json
import os
import re
import runpy
import subprocess
import sys

import flax.linen as nn
import jax
import jraph
import numpy as np
import pytest

from benchmarks import positive_control
from graphdst_jax import Tracker, UserError
from graphdst_jax.config import GraphConfig
from graphdst_jax.model import apply, get_parameter_shapes
from graphdst_jax.model.layer_interface import lower_graph_layer
from graphdst_jax.training.initialisation import build_initial_model
from graphdst_jax.weights.folder import load_model
from graphdst_jax.weights.model_files import save_model
from tests.helpers import (
    CORPUS,
    ROOT,
    TINY,
    TINY_SETTINGS,
    build_batch,
    build_random_model,
    load_small_config,
    run_cli,
)

EXAMPLE = ROOT / "examples" / "gated_layer.py"


class Scaling(nn.Module):
    @nn.compact
    def __call__(self, graph, self_loop):
        return graph._replace(nodes=graph.nodes * self.param("gain", nn.initializers.constant(3.0), self_loop.shape))


class Dropping(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, graph, self_loop):
        return graph._replace(edges=nn.Dropout(self.rate)(graph.edges, deterministic=not self.has_rng("dropout")))


class Typed(nn.Module):
    """Writes its keyword arguments into the nodes."""

    gain: float = 1.0

    @nn.compact
    def __call__(self, graph, self_loop, node_kinds, edge_types, edge_type_count):
        type_sums = jraph.segment_sum(edge_types + edge_type_count, graph.receivers, len(graph.nodes))
        return graph._replace(nodes=0 * graph.nodes + self.gain * (100 * type_sums + node_kinds)[:, None])


class WrongReturnType(nn.Module):
    def __call__(self, graph, self_loop):
        return graph.nodes


@pytest.mark.slow
def test_example_trains_and_compares_custom_layer(small_corpus, tmp_path, monkeypatch):
    command = [sys.executable, EXAMPLE, *TINY_SETTINGS, f"data={small_corpus}"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    default, gated, difference, low, high = map(float, re.findall(r"(-?[0-9.]+)%", printed))
    assert difference == pytest.approx(gated - default, abs=0.016) and low <= difference <= high

    run = tmp_path / "runs" / "gated" / "gated" / "seed-1"
    evaluate = (
        "eval",
        run,
        "--data",
        small_corpus,
        "--split",
        "dev",
        "--out",
        tmp_path / "dev",
        "--precision",
        "float32",
    )
    assert (
        run_cli(*evaluate).assert_user_error("gated_layer:GatedLayer", "--layer") and "gated_layer" not in sys.modules
    )
    assert run_cli("export", run, "--to", "torch", "--out", tmp_path / "torch").assert_user_error("no PyTorch form")
    (tmp_path / "moved.py").write_text(EXAMPLE.read_text())
    monkeypatch.chdir(tmp_path)
    accuracy = run_cli(*evaluate, "--layer", "moved:GatedLayer").json["slot_accuracy"]
    assert accuracy == json.loads((run / "best-dev" / "metrics.json").read_text())["slot_accuracy"]
    assert load_model(run, "moved:GatedLayer").params["graph"]["block_0"]["own_layer_0"]["Dense_2"]["bias"].any()


def test_example_trains_and_compares_custom_edge_type(small_corpus, tmp_path, monkeypatch, capsys):
    example = ROOT / "examples" / "typed_edges.py"
    assert len(example.read_text().splitlines()) < 40
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(example.parent)
    monkeypatch.setattr(sys, "argv", ["", *TINY_SETTINGS, f"data={small_corpus}"])
    runpy.run_path(str(example), run_name="__main__")
    default, venue, difference, low, high = map(float, re.findall(r"(-?[0-9.]+)%", capsys.readouterr().out))
    assert difference == pytest.approx(venue - default, abs=0.016) and low <= difference <= high

    run = tmp_path / "runs" / "typed-edges" / "venue" / "seed-0"
    assert run_cli("track", run).assert_user_error("typed_edges:VenueEdges", "--builder")
    (tmp_path / "same_edges.py").write_text(example.read_text())
    (tmp_path / "other_edges.py").write_text(
        example.read_text().replace('(venue, "venue", end)', '(end, "venue", venue)')
    )
    assert load_model(run, builder="same_edges:VenueEdges").spec.edge_types[-1] == "venue"
    assert run_cli("track", run, "--builder", "other_edges:VenueEdges").assert_user_error("gives other edges")
    monkeypatch.setattr("typed_edges.VenueEdges", importlib.import_module("other_edges").VenueEdges)
    resume = "train", *TINY, "model.graph.builder=typed_edges:VenueEdges", "--data", small_corpus, "--out", run
    assert run_cli(*resume).assert_user_error("another run", "gives other edges")


def test_layer_receives_kinds_types_and_arguments():
    model = build_random_model(f"model.graph={{layer: '{__name__}:Typed', layer_args: {{gain: 2}}, slot_nodes: all}}")
    batch, spec = build_batch(model), model.spec
    nodes = jax.jit(lambda: apply(spec, model.params, batch).encoded.fusions[0].nodes)()[:, 3:, 0]
    type_sums = np.array([spec.edge_types.index(slot.name) + len(spec.edge_types) for slot in spec.schema.slots])
    np.testing.assert_equal(np.asarray(nodes), 2 * (100 * type_sums + np.where(batch.inputs.filled, 1, 2)))


def test_edited_layer_does_not_load_onto_stored_weights(tmp_path, monkeypatch):
    class Edited(Scaling):
        def __call__(self, graph, self_loop):
            return super().__call__(graph._replace(nodes=graph.nodes + self_loop), self_loop)

    save_model(build_initial_model(load_small_config(f"model.graph.layer={__name__}:Scaling"), CORPUS), tmp_path / "m")
    monkeypatch.setitem(globals(), "Renamed", Scaling)
    monkeypatch.setitem(globals(), "Scaling", Edited)
    assert run_cli("track", tmp_path / "m", "--layer", f"{__name__}:Scaling").assert_user_error("does not compute what")
    export = "export", tmp_path / "m", "--layer", f"{__name__}:Renamed", "--out", tmp_path / "out", "--to"
    assert run_cli(*export, "torch").assert_user_error("no PyTorch form") and run_cli(*export, "hub").status == 0


@pytest.mark.slow
def test_only_the_variant_with_the_tables_edges_solves_the_positive_control(tmp_path):
    no_graph, paper, owner_edges = positive_control.compare_variants(tmp_path, seeds=1)
    assert max(no_graph.accuracy, paper.accuracy) < 0.75 and owner_edges.accuracy > 0.95


def test_custom_layer_uses_its_initialisers(tiny_run, tmp_path):
    layer = f"{__name__}:Scaling"
    model = build_initial_model(load_small_config(f"model.graph.layer={layer}", f"init_from={tiny_run}"), CORPUS)
    assert model.params["graph"]["block_0"]["own_layer_0"]["gain"].tolist() == [3] * 16
    save_model(model, tmp_path)
    with pytest.raises(UserError, match="never imports code by itself"):
        Tracker.load(tmp_path)
    assert load_model(tmp_path, layer).spec == model.spec


def test_resume_rejects_edited_custom_layer(small_corpus, tmp_path, monkeypatch):
    class Edited(nn.Module):
        @nn.compact
        def __call__(self, graph, self_loop):
            return graph._replace(nodes=graph.nodes + self.param("shift", nn.initializers.ones, ()))

    settings = f"model.graph.layer={__name__}:Scaling", "train.max_steps=1"
    command = "train", *TINY, *settings, "--data", small_corpus, "--out", tmp_path
    assert run_cli(*command).status == 0 and "finished already" in run_cli(*command).err
    spec = load_model(tmp_path, f"{__name__}:Scaling").spec
    monkeypatch.setitem(globals(), "Scaling", Edited)
    assert run_cli(*command).assert_user_error("graph layer's code differs")
    assert "shift" in get_parameter_shapes(spec)["graph"]["block_0"]["own_layer_0"]


def test_layer_fingerprint_covers_dropout_and_edges(monkeypatch):
    def lower_layer_with_rate(value):
        class WithRate(Dropping):
            rate: float = value

        monkeypatch.setitem(globals(), "Scaling", WithRate)
        return lower_graph_layer(GraphConfig(layer=f"{__name__}:Scaling"))

    assert lower_layer_with_rate(0.1) == lower_layer_with_rate(0.1) != lower_layer_with_rate(0.5)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (f"{__name__}:Dropping", "default or layer_args for each field"),
        ("nowhere:Layer", "No module named 'nowhere'; name a file"),
        ("gat", "is not rgcn, rgat or a class"),
        ("os:getcwd", "not a class"),
        ("pathlib:Path", "not a subclass"),
        (f"{__name__}:WrongReturnType", "must return"),
    ],
)
def test_invalid_custom_layer_is_rejected(small_corpus, tmp_path, layer, words):
    assert run_cli(
        "train", *TINY, f"model.graph.layer={layer}", "--data", small_corpus, "--out", tmp_path
    ).assert_user_error(words)


def test_unknown_layer_argument_is_rejected_with_the_valid_ones(small_corpus, tmp_path):
    settings = "model.graph.layer=rgcn", "model.graph.layer_args.head_count=2"
    result = run_cli("train", *TINY, *settings, "--data", small_corpus, "--out", tmp_path)
    assert result.assert_user_error("layer_args has head_count", "rgcn takes basis_count")
