"""What a worker process runs: one system, with its jobs kept between calls."""

import resource
import time
from typing import Any, NamedTuple

import jax

from benchmarks import jobs
from benchmarks.commands import get_peak_gigabytes
from benchmarks.jax_system import JaxSystem
from benchmarks.kernel_profile import profile_kernels
from benchmarks.workload import Workload

_system: jobs.System
_jobs: dict[str, jobs.Job]


class JobSummary(NamedTuple):
    """The work in one round of a job."""

    turns: int
    tokens_per_turn: float
    flops: float
    first_round_seconds: float  # with compilation; a worker's first job also counts what the system compiles ahead


def prepare_jobs(
    system: str,
    config_name: str,
    is_training: bool,
    workload: Workload,
    cache_directory: str,
    static_shapes: bool = True,
) -> dict[str, JobSummary]:
    """Build the system's jobs and run each once. `static_shapes` selects the PyTorch that is tuned for a GPU."""
    global _system, _jobs
    _system = JaxSystem(cache_directory) if system == "jax" else _create_torch_system(system, static_shapes)
    corpus, config = workload.load_corpus(), workload.load_config(config_name)
    build = jobs.build_training_jobs if is_training else jobs.build_inference_jobs
    _jobs = build(_system, workload, config, corpus, workload.build_model(config, corpus))
    summaries, started = {}, time.perf_counter()
    _system.compile_ahead()
    for name, job in _jobs.items():
        job.run()
        seconds, started = time.perf_counter() - started, time.perf_counter()
        summaries[name] = JobSummary(
            len(job.lengths), float(job.lengths.mean()), job.count_flops(workload.encoder), seconds
        )
    return summaries


def time_round(job: str) -> tuple[float, float | None]:
    """The seconds of one round, and those spent waiting for input."""
    return _jobs[job].time_round()


def profile_job(job: str) -> dict[str, Any]:
    """The kernels of one round."""
    return profile_kernels(_jobs[job].run, len(_jobs[job].lengths))


def measure_peak_memory() -> dict[str, float | None]:
    """This process's peak memory so far."""
    device = _system.get_peak_device_bytes()
    return {
        "peak_host_gb": get_peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF)),
        "peak_device_gb": device and device / 1e9,
    }


def _create_torch_system(system: str, static_shapes: bool) -> jobs.System:
    jax.config.update("jax_platforms", "cpu")
    from benchmarks.torch_gpu_systems import GpuTorchSystem
    from benchmarks.torch_systems import TorchSystem

    if static_shapes and system != "torch-plain":
        return GpuTorchSystem(encoder_only=system == "torch-bert-alone")
    return TorchSystem(tuned=system == "torch-tuned")
