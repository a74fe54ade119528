"""How long each command takes on next to no work, and how preparation grows with the corpus."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from graphdst_jax.data import Corpus, Dialogue, write_corpus
from graphdst_jax.data.demo import generate_demo_corpus


def get_peak_gigabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _measure_command(*arguments: object, cache: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "graphdst_jax", *map(str, arguments)]
    start = time.perf_counter()
    quiet: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    process = subprocess.Popen(command, env=os.environ | {"GRAPHDST_CACHE": str(cache)}, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return {"seconds": time.perf_counter() - start, "peak_host_gb": get_peak_gigabytes(usage)}


def measure_start_up() -> dict[str, float]:
    """With warm caches, on the demo model and two dialogues."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        data, run, scores = directory / "data", directory / "run", directory / "scores"
        write_corpus(generate_demo_corpus(sizes={"train": 2, "dev": 1, "test": 1}), data)
        train = "train", "--config", "demo", "--data", data, "--set", "train.max_steps=1", "--out"
        evaluate = "eval", run, "--data", data, "--out", scores
        for warming in [(*train, run), evaluate]:
            _measure_command(*warming, cache=directory / "cache")
        commands: dict[str, Sequence[object]] = {
            "--help": ["--help"],
            "data stats": ["data", "stats", data],
            "data convert": ["data", "convert", data, "--out", directory / "converted"],
            "train": [*train, directory / "again"],
            "eval": evaluate,
            "score": ["score", scores, "--data", data, "--out", directory / "scored"],
            "compare": ["compare", scores, scores],
            "track": ["track", run, data / "test.jsonl"],
            "export": ["export", run, "--to", "torch", "--out", directory / "exported"],
        }
        return {
            name: _measure_command(*command, cache=directory / "cache")["seconds"] for name, command in commands.items()
        }


def measure_scaling(corpus: Corpus) -> list[dict[str, float]]:
    """A one-step run on the training split and on ten copies of it: all that depends on the corpus's size, cold."""
    rows = []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for copies in (1, 10):
            train = [Dialogue(f"{copy}-{d.id}", d.turns) for copy in range(copies) for d in corpus.split("train")]
            data = directory / f"data{copies}"
            write_corpus(msgspec.structs.replace(corpus, splits={"train": train, "dev": train[:1]}), data)
            options = "--data", data, "--set", "train.max_steps=1", "--out", directory / f"run{copies}"
            measured = _measure_command("train", "--config", "demo", *options, cache=directory / f"cache{copies}")
            rows.append({"turns": sum(len(dialogue.turns) for dialogue in train)} | measured)
    return rows
