import os
import subprocess
import sys

import jax
import pytest

from graphdst_jax.config import ParameterGroup, load_config
from graphdst_jax.model.parameters import (
    get_parameter_group,
)
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.training.optimiser import create_schedule
from graphdst_jax.training.trainer import Trainer
from tests.helpers import CORPUS, ROOT, TINY_SETTINGS, build_random_model, load_small_config


def test_paper_config_has_published_learning_rates():
    groups = load_config("paper").optimiser

    def compute_rates(path):
        return [
            float(create_schedule(getattr(groups, get_parameter_group(path)), 100)(step))
            for step in (0, 5, 10, 55, 100)
        ]

    assert (
        compute_rates("bert/pooler/dense/kernel")
        == compute_rates("operation_head/bias")
        == pytest.approx([0, 2e-5, 4e-5, 2e-5, 0])
    )
    assert compute_rates("decoder/gate/kernel") == pytest.approx([0, 5e-5, 1e-4, 5e-5, 0])
    assert compute_rates("bert/embeddings/word_embeddings/embedding")[2] == pytest.approx(1.4e-4)
    assert compute_rates("graph/block_0/LayerNorm/scale") == pytest.approx([1e-3, 9.5e-4, 9e-4, 4.5e-4, 0])
    assert create_schedule(ParameterGroup(rate=1), 1)(0) == 1


@pytest.fixture(scope="module")
def trainer():
    settings = *TINY_SETTINGS, "train={min_steps: 200, length_buckets: 2}"
    return Trainer(
        load_small_config(*settings), CORPUS, build_random_model(*settings), detect_hardware(jax.devices()[:1])
    )


def test_step_compiles_once_per_capacity_and_donates_state(trainer, caplog):
    state = trainer.create_initial_state()
    with jax.log_compiles():
        for batch in trainer.iterate_device_batches(range(40)):
            before = state
            with jax.transfer_guard("disallow"):
                state, _ = trainer.run_step(state, batch)
    compilations = [record for record in caplog.messages if record.startswith("Compiling jit(train_step_packed)")]
    assert len(compilations) == len(trainer.batches.capacities) == 2
    assert all(array.is_deleted() for array in jax.tree.leaves(before.params))


def test_results_are_independent_of_batch_partitioning():
    """In a process of its own, because the number of devices is fixed when JAX starts."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.training.split_batches"], cwd=ROOT, env=environment, text=True
    )
    gaps = dict(line.rsplit(maxsplit=1) for line in printed.splitlines())
    assert list(gaps) == ["2 devices", "8 devices", "accumulation", "pmap", "inference on 8 devices"]
    assert all(float(gap) < 1e-5 for gap in gaps.values()), gaps
