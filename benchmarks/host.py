"""Times the host's part of training and evaluation with an accelerator's settings. It needs no accelerator."""

import argparse
import dataclasses
import time
from collections.abc import Callable
from statistics import median

from jax.stages import Compiled

from benchmarks.workload import ForcedPredictor, Workload, add_data_argument
from graphdst_jax.cli.output import print_json
from graphdst_jax.config import EncoderConfig
from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.inference.rollout import roll_out
from graphdst_jax.model import Numerics
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.utils.buffers import PackedTree

_ALL_AUGMENTATION = "train.plain_epochs=0", "train.slot_shuffle=0.5"
_SMALL_ENCODER = EncoderConfig(16, 1, 2, 16, 30522)  # the host's work does not depend on its size
_STEP_COUNT, _ROUND_COUNT = 200, 7


class _ReplayingEngine(JaxEngine):
    """Runs each distinct batch once, and from then on returns the recorded outputs."""

    outputs: dict[bytes, PackedTree]

    def _run_program(self, program: Compiled, inputs: PackedTree) -> PackedTree:
        if (key := inputs.buffer.tobytes()) not in self.outputs:
            self.outputs[key] = super()._run_program(program, inputs)
        return self.outputs[key]


def time_median_round(run_round: Callable[[], object]) -> float:
    """The median seconds of a round, after one that is not timed."""
    seconds = []
    for _ in range(1 + _ROUND_COUNT):
        started = time.perf_counter()
        run_round()
        seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=__doc__)
    add_data_argument(parser)
    workload = Workload(parser.parse_args().data, encoder=_SMALL_ENCODER, overrides=_ALL_AUGMENTATION)
    hardware = dataclasses.replace(detect_hardware(), is_cpu=False, memory_bytes=2**36)
    config, corpus = workload.load_config("fast"), workload.load_corpus()
    model, dialogues = workload.build_model(config, corpus), corpus.split("test")

    trainer = Trainer(config, corpus, model, hardware)
    batch_seconds = time_median_round(lambda: sum(1 for _ in trainer.iterate_device_batches(range(_STEP_COUNT))))
    engine = _ReplayingEngine(model.spec, model.params, Numerics(), hardware)
    engine.outputs = {}
    predictor = ForcedPredictor(model, engine)
    roll_out_seconds = time_median_round(
        lambda: roll_out(predictor, dialogues, ("operation", "value"), return_graph_view=True)
    )
    print_json({
        "training_turns_per_second": round(_STEP_COUNT * config.train.batch_size / batch_seconds),
        "roll_out_microseconds_per_turn": round(1e6 * roll_out_seconds / sum(len(d.turns) for d in dialogues), 1),
    })  # fmt: skip


if __name__ == "__main__":
    main()
