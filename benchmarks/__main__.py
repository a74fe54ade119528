"""python -m benchmarks [--quick] --json FILE"""

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import commands, encoders, options, worker
from benchmarks.jax_system import describe_device
from benchmarks.processes import WorkerProcess
from benchmarks.results import build_row, describe_versions, print_rows
from benchmarks.workload import Workload, add_data_argument
from graphdst_jax.errors import UserError
from graphdst_jax.utils.storage import encode_json, write_file

SYSTEMS = {"paper": ["jax", "torch-plain", "torch-tuned"], "fast": ["jax", "torch-tuned"]}
QUICK_PARTS = ["train", "inference", "commands"]
SLOW_PARTS = ["scaling", "options", "encoders"]


def measure_systems(
    config: str, systems: list[str], is_training: bool, workload: Workload, device: dict
) -> Iterator[dict]:
    """All systems stay loaded and take turns, round by round, so that a noisy minute hits each of them."""
    with contextlib.ExitStack() as stack:
        cache_directory = stack.enter_context(tempfile.TemporaryDirectory())
        processes = {system: stack.enter_context(WorkerProcess(system != "torch-plain")) for system in systems}
        arguments = config, is_training, workload, cache_directory, device["platform"] != "cpu"
        summaries = {
            name: process.submit(worker.prepare_jobs, name, *arguments).result() for name, process in processes.items()
        }

        def time_round(system: str, job: str) -> tuple[float, float | None]:
            seconds, waited = processes[system].submit(worker.time_round, job).result()
            print(f"{job} {config} {system}: {seconds:.2f} s", file=sys.stderr)
            return seconds, waited

        for job in summaries["jax"]:
            if is_training and "torch-tuned" in systems:
                time_round("torch-tuned", job)  # its second step still allocates
            rounds = [{system: time_round(system, job) for system in systems} for _ in range(workload.rounds)]
            for system in systems:
                timings = [by_system[system] for by_system in rounds]
                row = build_row(job, config, system, summaries[system][job], timings, device["flops"])
                yield row | processes[system].submit(worker.measure_peak_memory).result()


def measure_in_process(function: Callable[..., dict], *arguments: Any) -> dict:
    """`function` of `arguments` and an empty compilation cache."""
    with tempfile.TemporaryDirectory() as cache_directory, WorkerProcess() as process:
        return process.submit(function, *arguments, cache_directory).result()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time graphdst-jax against PyTorch.")
    parser.add_argument("--json", type=Path, required=True, metavar="FILE", help="where to write every figure")
    parser.add_argument("--quick", action="store_true", help="less work in each round")
    add_data_argument(parser)
    parser.add_argument("--only", choices=[*QUICK_PARTS, *SLOW_PARTS], action="append")
    arguments = parser.parse_args()
    parts = arguments.only or [*QUICK_PARTS, *([] if arguments.quick else SLOW_PARTS)]

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the device
    with WorkerProcess() as process:
        device = process.submit(describe_device).result()
    if device["platform"] != "cpu":
        workload = Workload(arguments.data, 32, 50, 200 if arguments.quick else 1000, 100, 3 if arguments.quick else 7)
    elif arguments.quick:
        workload = Workload(arguments.data, batch_size=16, train_steps=1, dialogues=5, latency_turns=6, rounds=3)
    else:
        workload = Workload(arguments.data, batch_size=32, train_steps=1, dialogues=24, latency_turns=20, rounds=3)
    try:
        corpus = workload.load_corpus()
    except UserError as error:
        parser.error(str(error))
    with_torch = importlib.util.find_spec("torch") is not None and device["platform"] != "tpu"
    if not with_torch:
        print("PyTorch is not installed or cannot use this device, so only JAX is timed", file=sys.stderr)

    report: dict[str, Any] = {
        "device": device | {"cores": os.cpu_count(), "system": platform.platform()},
        "versions": describe_versions(),
        "workload": workload,
        "rows": [
            row
            for part in ("train", "inference")
            for config, systems in SYSTEMS.items()
            if part in parts
            for row in measure_systems(config, systems if with_torch else ["jax"], part == "train", workload, device)
        ],
        "start_up_seconds": commands.measure_start_up() if "commands" in parts else None,
        "scaling": commands.measure_scaling(corpus) if "scaling" in parts else None,
        "options": measure_in_process(options.measure_training_rates, workload) if "options" in parts else None,
        "encoders": {
            name: rates
            for group in (encoders.GROUPS if "encoders" in parts else ())
            for name, rates in measure_in_process(encoders.measure_encoders, group, workload).items()
        },
    }
    write_file(arguments.json, encode_json(report))
    if report["rows"]:
        print_rows(report["rows"])
    for part in ("start_up_seconds", *SLOW_PARTS):
        if report[part]:
            print(f"{part}: {json.dumps(report[part])}")


if __name__ == "__main__":
    main()
