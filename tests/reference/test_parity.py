"""Against our PyTorch reference."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from graphdst_jax.model import Numerics, apply, decoder, fusion, gcn
from graphdst_jax.model.losses import mean_losses
from graphdst_jax.reference import model as reference
from graphdst_jax.reference import parity, training
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.weights.folder import load_model
from graphdst_jax.weights.model_files import save_model
from tests.helpers import (
    CORPUS,
    assert_trees_close,
    build_batch,
    build_random_model,
    load_small_config,
    read_directory,
    run_cli,
)

RICH = "slot_nodes: all, same_name_edges: true, same_value_edges: true, edges: {link: [[hotel/name, taxi]]}"
VARIANTS = [
    ("compact", "{}"),
    ("spelled", "{}"),
    ("spelled", "{enabled: false}"),
    ("compact", "{layers: 2, blocks: 2, query: slot, aggregation: mean}"),
    ("compact", "{fuse: active_domain, co_occurrence: false, composition: correlate, aggregation: attention}"),
    ("compact", f"{{{RICH}}}"),
    ("compact", "{layer: rgcn, slot_nodes: active_domain, same_value_edges: true, layer_args: {basis_count: 3}}"),
    ("compact", f"{{{RICH}, layer: rgat, layer_args: {{head_count: 2}}}}"),
]


@pytest.mark.parametrize(("layout", "graph"), VARIANTS)
def test_stages_and_gradients_match_reference(layout, graph):
    model = build_random_model(f"model.layout={layout}", f"model.graph={graph}")
    batch = parity.sample_batch(model, CORPUS, "train")
    theirs = parity.compute_torch_stages(reference.from_model(model), batch)
    for stage in parity.compare_stages(parity.compute_jax_stages(model, batch, Numerics()), theirs):
        assert stage["absolute"] < 1e-4, stage


def test_loss_without_teacher_forcing_matches_reference():
    model = build_random_model()
    forced = build_batch(model)
    free = forced._replace(teacher_forced=np.array(False))
    module = reference.from_model(model)
    ours = jax.jit(lambda batch: mean_losses(apply(model.spec, model.params, batch), batch.targets))(free)
    theirs, with_teacher = (
        module.compute_losses(reference.to_tensors(batch)).detach().numpy() for batch in (free, forced)
    )
    np.testing.assert_allclose(ours[:3], theirs, atol=1e-5)
    assert abs(theirs[1] - with_teacher[1]) > 1e-3


def test_fifty_optimiser_steps_match_reference():
    config = load_small_config(
        "train={batch_size: 8, max_steps: 50}",
        "optimiser={encoder: {weight_decay: 0.1}, words: {rate: 1e-3}, graph: {warmup: 0}, heads: {weight_decay: 0.1}}",
        "optimiser.layer_decay=0.5",
    )
    trainer = Trainer(config, CORPUS, build_random_model(), detect_hardware(jax.devices()[:1]))
    state, module = trainer.create_initial_state(), reference.from_model(trainer.model)
    optimiser, scheduler = training.make_optimiser(module, config.optimiser, 50)
    ours, theirs = [], []
    for step, batch in enumerate(trainer.iterate_device_batches(range(50))):
        state, losses = trainer.run_step(state, batch)
        single = jax.tree.map(lambda array: array[0], trainer.batches(step))
        ours.append(losses[:3])
        theirs.append(training.train_step(module, optimiser, scheduler, single, config).numpy())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)
    assert np.sum(ours[-5:]) < 0.9 * np.sum(ours[:5])


def test_export_round_trip_is_byte_identical(tiny_run, tmp_path):
    assert run_cli("export", tiny_run, "--to", "torch", "--out", tmp_path / "torch").status == 0
    reference.save(reference.load(tmp_path / "torch"), load_model(tmp_path / "torch"), tmp_path / "saved")
    assert run_cli("export", tmp_path / "saved", "--to", "jax", "--out", tmp_path / "back").status == 0
    assert read_directory(tmp_path / "back") == read_directory(tiny_run / "model")


def test_export_loads_as_state_dict(tiny_run, tmp_path):
    from safetensors.torch import load_file

    model = load_model(tiny_run)
    save_model(model, tmp_path, "torch")
    module = reference.GraphDST(model.spec)
    module.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_trees_close(reference.to_model(module, model).params, model.params, 0)


def test_parity_command_passes_for_trained_model(demo_run):
    report = run_cli("parity", demo_run, "--data", "demo", "--dialogues", 20, "--json").json
    assert report["first_failure"] is None and report["equal_states"] == 1
    assert all(1e-5 < stage["bfloat16_relative"] < 0.2 for stage in report["stages"])


gate_logit = decoder.Decoder.compute_gate_logit


@pytest.mark.parametrize(
    ("stage", "inject_fault"),
    [
        ("graph nodes", lambda patch: patch.setitem(gcn._COMPOSITIONS, "subtract", jax.numpy.add)),
        ("fusion", lambda patch: patch.setattr(fusion, "mix_with_gate", lambda beta, c, g: beta * g + (1 - beta) * c)),
        (
            "value distributions",
            lambda patch: patch.setattr(decoder.Decoder, "compute_gate_logit", lambda *x: -gate_logit(*x)),
        ),
    ],
    ids=["gcn", "fusion", "copy gate"],
)
def test_injected_fault_fails_at_its_stage(monkeypatch, stage, inject_fault):
    model = build_random_model("scratch_encoder.num_hidden_layers=1")
    batch = parity.sample_batch(model, CORPUS, "train")
    inject_fault(monkeypatch)
    ours, theirs = (
        parity.compute_jax_stages(model, batch, Numerics()),
        parity.compute_torch_stages(reference.from_model(model), batch),
    )
    assert next(row["stage"] for row in parity.compare_stages(ours, theirs) if not row["passed"]) == stage


def test_parity_command_names_the_first_failing_stage(demo_run, monkeypatch):
    monkeypatch.setattr("graphdst_jax.reference.graph.GraphBlock.fuse_slots", lambda _, slots, __: slots)
    result = run_cli("parity", demo_run, "--data", "demo", "--dialogues", 2)
    assert result.status == 1 and "fails first at: fusion\n" in result.err and "equal states" in result.out
