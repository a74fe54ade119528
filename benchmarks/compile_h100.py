"""Compiles every program of the shipped configs for an H100, on a host without one, and prints what each costs.

It needs the `cuda` extra. cuDNN's attention compiles only with NVIDIA's driver, so `q + k + v` stands in for it.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies
from jax.stages import Traced

from benchmarks.hlo_statistics import summarise_program
from benchmarks.workload import Workload, add_data_argument
from graphdst_jax.arrays import BatchCapacity
from graphdst_jax.cli.output import print_table
from graphdst_jax.config import load_config
from graphdst_jax.data import load_corpus
from graphdst_jax.inference.jax_engine import JaxEngine
from graphdst_jax.model import bert
from graphdst_jax.runtime.devices import Hardware, get_compiler_options
from graphdst_jax.training.initialisation import build_initial_model
from graphdst_jax.training.trainer import Trainer
from graphdst_jax.utils.storage import encode_json, write_file

CONFIGS = ("demo", "fast", "paper")
JOBS = ("reference", "train", "inference", "search")
# The train step at these lengths is comparable between commits, whatever buckets the corpus gives.
REFERENCE_LENGTHS = {"demo": 64, "fast": 112, "paper": 256}

_MEMORY_BYTES = 84_942_979_072
_DEVICE_INFO = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "max_blocks_per_multiprocessor": 32,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": _MEMORY_BYTES,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{major: 9}",
    "runtime_version": '"13.2.0"',
    "driver_version": '"13.2.0"',
    "compile_time_toolkit_version": '"13.2.0"',
    "dnn_version": '"9.23.0"',
}


def describe_h100() -> Hardware:
    """A compile-only H100, from XLA's description of one."""
    fields = " ".join(f"{name}: {value}" for name, value in _DEVICE_INFO.items())
    target = f'gpu_device_info {{{fields}}} platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"'
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return Hardware(
        devices=tuple(topology.devices),
        is_cpu=False,
        has_bfloat16=True,
        has_cudnn_attention=True,
        memory_bytes=_MEMORY_BYTES * 3 // 4,  # JAX's default share
        compiler_options=get_compiler_options("cuda"),
    )


def trace_programs(name: str, workload: Workload, jobs: list[str]) -> Iterator[tuple[str, BatchCapacity, Traced]]:
    """Every program that training, dev evaluation and tracking can need with the config `name`."""
    config, hardware = load_config(name), describe_h100()
    corpus = load_corpus("demo") if name == "demo" else workload.load_corpus()
    model = build_initial_model(config, corpus) if name == "demo" else workload.build_model(config, corpus)
    trainer = Trainer(config, corpus, model, hardware)
    planned, length = trainer.batches.capacities, REFERENCE_LENGTHS[name]
    reference = min(planned, key=lambda capacity: abs(capacity.length - length))._replace(length=length)
    for capacity in dict.fromkeys([reference] * ("reference" in jobs) + planned * ("train" in jobs)):
        yield "reference" if capacity == reference else "train", capacity, trainer.trace_step(capacity)
    engines = [JaxEngine(model.spec, None, trainer.numerics, hardware, minimal) for minimal in (False, True)]
    for capacity in dict.fromkeys(c for engine in engines for c in engine.planner.capacities if "inference" in jobs):
        yield "inference", capacity, engines[0].program.trace_prediction(capacity)
    for capacity in engines[0].planner.search_capacities if "search" in jobs else ():
        yield "search", capacity, engines[0].program.trace_search(capacity)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.compile_h100", description=__doc__)
    add_data_argument(parser)
    parser.add_argument("--config", choices=CONFIGS, nargs="+", default=CONFIGS)
    parser.add_argument("--job", choices=JOBS, nargs="+", default=JOBS)
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write every figure")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")

    rows: list[dict[str, Any]] = []
    with mock.patch.object(bert, "compute_cudnn_attention", lambda q, k, v, mask: q + k + v):
        for name in arguments.config:
            for job, capacity, traced in trace_programs(name, Workload(arguments.data), arguments.job):
                row = {"config": name, "job": job, "shape": f"{capacity.turns} x {capacity.length}"}
                rows.append(row | summarise_program(traced.lower().compile()))
                print(*rows[-1].values(), file=sys.stderr)
    if arguments.json:
        write_file(arguments.json, encode_json({"jax": jax.__version__, "rows": rows}))
    print_table([list(rows[0]), *([str(value) for value in row.values()] for row in rows)])


if __name__ == "__main__":
    main()
