"""The kernels that take the most device time, from JAX's profiler."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

_TOP_KERNEL_COUNT = 25


def profile_kernels(run: Callable[[], object], turn_count: int) -> dict[str, Any]:
    """Profile `run`, which processes `turn_count` turns. Kernels whose names differ only in a suffix are summed."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    nanoseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
        for event in _iterate_kernel_events(profile):
            name = re.sub(r"[._][0-9]+$", "", event.name)[:80]
            nanoseconds[name] += event.duration_ns
            launches[name] += 1
    return {
        "kernel_microseconds_per_turn": nanoseconds.total() / 1e3 / turn_count,
        "launches_per_turn": launches.total() / turn_count,
        "top_kernels": [
            {"name": name, "share": time / nanoseconds.total(), "launches_per_turn": launches[name] / turn_count}
            for name, time in nanoseconds.most_common(_TOP_KERNEL_COUNT)
        ],
    }


def _iterate_kernel_events(profile: Any) -> Iterator[Any]:
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:") and line.name.startswith(("Stream", "XLA Ops")):
                yield from line.events
            elif jax.default_backend() == "cpu":
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
