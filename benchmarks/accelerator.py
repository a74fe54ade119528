"""Qualifies a GPU or TPU, offline: checks the demo and the numerics, then times `fast` and `paper` beside PyTorch."""

import argparse
import contextlib
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from benchmarks import checks, worker
from benchmarks.jax_system import describe_device
from benchmarks.processes import WorkerProcess
from benchmarks.results import build_row, describe_versions, print_rows
from benchmarks.workload import Workload, add_data_argument
from graphdst_jax.config import EncoderConfig
from graphdst_jax.utils.storage import encode_json, write_file

CHECKS = ("demo", "numerics")
CONFIGS = ("fast", "paper")
SYSTEMS = {"train": ("jax", "torch-tuned", "torch-bert-alone"), "inference": ("jax", "torch-tuned")}

_CONCURRENT_MEMORY_BYTES = 50e9  # below this, the parts do not fit on the device together
TINY_WORKLOAD: dict[str, Any] = {
    "batch_size": 4,
    "train_steps": 1,
    "dialogues": 4,
    "latency_turns": 2,
    "rounds": 1,
    "encoder": EncoderConfig(16, 1, 2, 16, 4096),
    "overrides": ("train.max_steps=3", "train.length_buckets=1"),
}


class Qualification:
    """Runs the parts, each in its own process, and rewrites the report after each result."""

    def __init__(self, workload: Workload, report_file: Path, cache_directory: str, timeout_seconds: float) -> None:
        self._workload, self._report_file, self._cache_directory = workload, report_file, cache_directory
        self._timeout_seconds = timeout_seconds
        with WorkerProcess() as process:
            device = process.submit(describe_device).result()
        self.report: dict[str, Any] = {
            "device": device,
            "versions": describe_versions(),
            "workload": workload,
            "rows": [],
            "errors": {},
        }

    def run_parts(self, parts: list[str]) -> None:
        """Compile `parts` side by side, then time them one at a time, with nothing else running."""
        with contextlib.ExitStack() as stack:
            processes = {part: stack.enter_context(WorkerProcess()) for part in parts}
            futures = {part: self._start_part(part, process) for part, process in processes.items()}
            deadline = time.monotonic() + self._timeout_seconds
            prepared: dict[str, Any] = {}
            for part, future in futures.items():
                with self._record_outcome(part, "prepared", processes[part]):
                    (self.report if part in CHECKS else prepared)[part] = future.result(deadline - time.monotonic())
            for part, jobs in prepared.items():
                with self._record_outcome(part, "timed", processes[part]):
                    self._time_jobs(part, processes[part], jobs)

    def _start_part(self, part: str, process: WorkerProcess) -> Future:
        if part == "demo":
            return process.submit(checks.check_demo, self._cache_directory, list(self._workload.overrides))
        if part == "numerics":
            return process.submit(checks.check_numerics, self._workload)
        kind, config, system = part.split(":")
        return process.submit(
            worker.prepare_jobs, system, config, kind == "train", self._workload, self._cache_directory
        )

    def _time_jobs(self, part: str, process: WorkerProcess, jobs: dict[str, worker.JobSummary]) -> None:
        def call_worker(*arguments: Any) -> Any:
            return process.submit(*arguments).result(self._timeout_seconds)

        _, config, system = part.split(":")
        rows = []
        for job, summary in jobs.items():
            timings = [call_worker(worker.time_round, job) for _ in range(self._workload.rounds)]
            row = build_row(job, config, system, summary, timings, self.report["device"]["flops"])
            rows.append(row | call_worker(worker.measure_peak_memory))
            self.report["rows"].append(rows[-1])
        for row in rows if system == "jax" else ():  # last, because the profiler slows later launches
            row.update(call_worker(worker.profile_job, row["job"]))

    @contextlib.contextmanager
    def _record_outcome(self, part: str, stage: str, process: WorkerProcess) -> Iterator[None]:
        try:
            yield
            print(f"{part}: {stage}", file=sys.stderr)
        except Exception as error:  # whatever one part raises, the others go on
            process.kill_process()
            self.report["errors"][part] = f"{type(error).__name__}: {error.__cause__ or error}"
            print(f"{part}: failed with {self.report['errors'][part]}", file=sys.stderr)
        write_file(self._report_file, encode_json(self.report))


def list_parts(with_torch: bool) -> list[str]:
    """The checks, then each timed part as `kind:config:system`."""
    timed = [
        f"{kind}:{config}:{system}"
        for kind, systems in SYSTEMS.items()
        for config in CONFIGS
        for system in systems
        if with_torch or system == "jax"
    ]
    return [*CHECKS, *timed]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--json", type=Path, required=True, metavar="FILE", help="where to write every figure")
    add_data_argument(parser)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="parts whose name contains one of these"
    )
    parser.add_argument("--timeout", type=float, default=360, metavar="SECONDS", help="for a part to compile or run")
    parser.add_argument("--tiny", action="store_true", help="a smoke test of every part; its timings are invalid")
    arguments = parser.parse_args()
    started = time.monotonic()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the device
    workload = Workload(arguments.data, **(TINY_WORKLOAD if arguments.tiny else {"train_steps": 50}))
    workload.load_corpus()  # parsed once, into the cache

    with tempfile.TemporaryDirectory() as cache_directory:
        qualification = Qualification(workload, arguments.json, cache_directory, arguments.timeout)
        report, device = qualification.report, qualification.report["device"]
        parts = list_parts(with_torch=device["platform"] != "tpu" and importlib.util.find_spec("torch") is not None)
        parts = [part for part in parts if any(text in part for text in arguments.only)]
        if not parts:
            parser.error(f"--only matches none of {', '.join(list_parts(with_torch=True))}")
        # A TPU serves one process at a time.
        is_shared = device["platform"] == "gpu" and device["memory_bytes"] >= _CONCURRENT_MEMORY_BYTES
        for group in [parts] if is_shared or arguments.tiny else [[part] for part in parts]:
            qualification.run_parts(group)
    report["seconds"] = time.monotonic() - started
    write_file(arguments.json, encode_json(report))

    if report["rows"]:
        print_rows(report["rows"])
    passed = {check: report[check]["passed"] for check in CHECKS if check in report}
    print(f"checks passed: {passed}; failed parts: {list(report['errors'])}; {report['seconds']:.0f} s")
    return 0 if all(passed.values()) and not report["errors"] else 1


if __name__ == "__main__":
    sys.exit(main())
