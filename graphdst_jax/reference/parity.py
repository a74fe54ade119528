"""Runs a model in JAX and in the PyTorch reference, and finds the first stage at which they differ."""

from statistics import fmean
from typing import Any

import jax
import msgspec

from graphdst_jax.arrays import Batch
from graphdst_jax.data.corpus import Corpus
from graphdst_jax.evaluation.evaluate import Evaluation, evaluate
from graphdst_jax.evaluation.stages import Stages, compare_stages, compute_jax_stages, name_stages, sample_batch
from graphdst_jax.inference.engine import Engine
from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.inference.predictor import Predictor
from graphdst_jax.model import Numerics
from graphdst_jax.reference import model as reference
from graphdst_jax.reference.engine import TorchEngine
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.weights.bundle import Model

MIN_STATE_AGREEMENT = 0.999


def check_parity(model: Model, corpus: Corpus, split: str, dialogues: int | None = None) -> dict[str, Any]:
    """Compare every stage on a sample, and the states of the first `dialogues` of `split`, by default all."""
    corpus = msgspec.structs.replace(corpus, splits={split: corpus.split(split)[:dialogues]})
    module, batch, bfloat16 = (
        reference.from_model(model),
        sample_batch(model, corpus, split),
        detect_hardware().choose_numerics("bfloat16"),
    )
    actual = compute_jax_stages(model, batch, Numerics())
    stages = compare_stages(actual, compute_torch_stages(module, batch))
    for stage, rounding in zip(stages, compare_stages(compute_jax_stages(model, batch, bfloat16), actual), strict=True):
        stage["bfloat16_relative"] = rounding["relative"]

    def evaluate_engine(engine: Engine) -> Evaluation:
        return evaluate(Predictor(model, engine), corpus, split, progress=True)

    exact, rounded = (
        evaluate_engine(JaxEngine(model.spec, model.params, numerics)) for numerics in (Numerics(), bfloat16)
    )
    equal_states = _compute_state_agreement(exact, evaluate_engine(TorchEngine(module)))
    failures = [stage["stage"] for stage in stages if not stage["passed"]]
    return {
        "stages": stages,
        "turns": exact.metrics["turns"],
        "equal_states": equal_states,
        "joint_goal_accuracy": exact.metrics["joint_goal_accuracy"],
        "bfloat16": {
            "equal_states": _compute_state_agreement(exact, rounded),
            "joint_goal_accuracy": rounded.metrics["joint_goal_accuracy"],
        },
        "first_failure": failures[0] if failures else "states" if equal_states < MIN_STATE_AGREEMENT else None,
    }


def compute_torch_stages(module: reference.GraphDST, batch: Batch) -> Stages:
    """Run the reference forward and backward on `batch`."""
    tensors = reference.to_tensors(batch)
    module.zero_grad()
    losses = module.compute_losses(tensors)
    losses.sum().backward()
    encoded = module.encode(tensors.inputs)
    computed = (
        encoded.hidden_states,
        list(zip(encoded.graph_nodes, encoded.fused, strict=True)),
        (encoded.operation_logits, encoded.domain_logits),
        module.compute_value_distributions(encoded, tensors.targets),
        losses,
        {name: 0 * weight if weight.grad is None else weight.grad for name, weight in module.named_parameters()},
    )
    return dict(name_stages(module.spec, batch, *jax.tree.map(lambda tensor: tensor.detach().numpy(), computed)))


def _compute_state_agreement(a: Evaluation, b: Evaluation) -> float:
    dialogues = zip(a.tracked, b.tracked, strict=True)
    return fmean(x.state == y.state for pair in dialogues for x, y in zip(*pair, strict=True))
