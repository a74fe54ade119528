"""Prints how far three steps end from those of one device, for each way of splitting the batch. Needs 8 devices."""

import functools

import jax
import numpy as np

from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.model import Numerics
from graphdst_jax.runtime.compilation import use_compilation_cache
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.training.step import train_step
from graphdst_jax.training.trainer import Trainer
from tests.helpers import (
    CORPUS,
    TINY_SETTINGS,
    build_random_model,
    build_training_examples,
    build_unforced_outputs,
    load_small_config,
)

# 13 turns leave some devices padding. A larger epsilon stops Adam from magnifying gradients that are only rounding.
SETTINGS = [
    *TINY_SETTINGS,
    "model={dropout: 0, attention_dropout: 0}",
    "train={batch_size: 13, max_steps: 3}",
    "optimiser.epsilon=1e-3",
]
STEPS = range(3)


def create_trainer(devices, *settings):
    return Trainer(
        load_small_config(*SETTINGS, *settings),
        CORPUS,
        build_random_model(*SETTINGS),
        detect_hardware(jax.devices()[:devices]),
    )


def train_steps(trainer):
    state = trainer.create_initial_state()
    for batch in trainer.iterate_device_batches(STEPS):
        state, losses = trainer.run_step(state, batch)
    return state.params, losses


def train_steps_under_pmap(trainer):
    bound = {"spec": trainer.model.spec, "optimiser": trainer.optimiser, "weights": load_small_config().train.loss}
    step = jax.pmap(functools.partial(train_step, **bound, axis_name="devices"), axis_name="devices")
    state = jax.tree.map(lambda array: np.stack([array] * 2), trainer.create_initial_state())
    for index in STEPS:
        batch = trainer.batches(index)
        assert len(set(batch.targets.value_lengths.sum(axis=1))) > 1 or index
        state, losses = step(state, jax.tree.map(lambda array: array[:, None], batch))
    return jax.tree.map(lambda array: np.asarray(array)[0], (state.params, losses))


def predict_confidences(device_count):
    model = build_random_model(*SETTINGS)
    engine = JaxEngine(
        model.spec, model.params, Numerics(), detect_hardware(jax.devices()[:device_count]), minimal=True
    )
    turns = build_training_examples(model).turns
    return engine.submit_turns(turns, build_unforced_outputs(turns))().confidences


if __name__ == "__main__":
    use_compilation_cache()
    expected = jax.device_get(train_steps(create_trainer(1)))
    for name, result in {
        "2 devices": train_steps(create_trainer(2)),
        "8 devices": train_steps(create_trainer(8)),
        "accumulation": train_steps(create_trainer(1, "runtime.micro_batch_size=4")),
        "pmap": train_steps_under_pmap(create_trainer(2)),
    }.items():
        print(name, max(jax.tree.leaves(jax.tree.map(lambda a, b: abs(np.asarray(a) - b).max(), result, expected))))
    trainer = create_trainer(8)
    lowered = trainer.trace_step(trainer.batches.capacities[0]).lower(lowering_platforms=("tpu",))
    assert "all_reduce" in lowered.as_text()
    print("inference on 8 devices", abs(predict_confidences(8) - predict_confidences(1)).max())
