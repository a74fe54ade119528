"""The server's throughput, added latency and behaviour under overload: `python -m benchmarks.serving MODEL`."""

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.load_generator import Connection, Response, encode_request, replay_dialogues, send_at_rate
from benchmarks.workload import Workload, add_data_argument
from graphdst_jax import Tracker
from graphdst_jax.data import Dialogue
from graphdst_jax.inference.rollout import roll_out

CLIENT_COUNT = 32
OVERLOAD_FACTOR = 10
_MEMORY_SAMPLE_COUNT = 5
_SAMPLE_DIALOGUE_COUNT = 20

Figures = dict[str, Any]


@contextlib.contextmanager
def start_server(model: str, precision: str) -> Iterator[int]:
    """Run `graphdst serve` on loopback, and yield its port once it is warm."""
    command = [sys.executable, "-m", "graphdst_jax", "serve", model, "--precision", precision, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            for line in process.stderr:
                sys.stderr.write(line)
                if line.startswith("ready at"):
                    threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
                    yield int(line.rpartition(":")[2])
                    return
            raise RuntimeError("the server exited before it was ready")
        finally:
            process.terminate()
            process.wait()


def summarise_latency(seconds: Sequence[float]) -> Figures:
    if not seconds:
        return {}
    return {f"p{rank}_ms": round(1000 * float(np.percentile(seconds, rank)), 2) for rank in (50, 99)}


def select_seconds(responses: Sequence[Response], status: int) -> list[float]:
    return [response.seconds for response in responses if response.status == status]


async def fetch_metric(port: int, name: str) -> float:
    """NaN if the server lacks it: only Linux has the process metrics."""
    with contextlib.closing(Connection(port)) as connection:
        families = text_string_to_metric_families((await connection.send_request(b"", b"GET /metrics")).body.decode())
    return next((sample.value for family in families for sample in family.samples if sample.name == name), np.nan)


async def measure_server_rate(port: int, dialogues: Sequence[Dialogue]) -> tuple[float, list[float]]:
    """The turns per second of CLIENT_COUNT clients, and the latency of each turn."""
    start = time.perf_counter()
    exchanges = await replay_dialogues(port, dialogues, CLIENT_COUNT)
    return len(exchanges) / (time.perf_counter() - start), [response.seconds for _, response in exchanges]


def measure_eval_rate(tracker: Tracker, normalised_dialogues: Sequence[Dialogue]) -> float:
    """The turns per second of `eval`'s roll-out, without its loading, scoring and report."""
    start = time.perf_counter()
    tracked = roll_out(tracker.predictor, normalised_dialogues)
    return sum(map(len, tracked)) / (time.perf_counter() - start)


async def measure_one_client(port: int, tracker: Tracker, dialogues: Sequence[Dialogue]) -> Figures:
    """Each turn goes through both paths, in alternating order, so that both see the same machine load."""
    step_seconds: list[float] = []
    server_seconds: list[float] = []
    with contextlib.closing(Connection(port)) as connection:
        for dialogue in dialogues:
            conversation = None
            for turn in dialogue.turns:
                body = encode_request(turn.system, turn.user, conversation)
                for is_server in (True, False) if len(step_seconds) % 2 else (False, True):
                    if is_server:
                        server_seconds.append((await connection.send_request(body)).seconds)
                    else:
                        start = time.perf_counter()
                        conversation = tracker.step(conversation, system=turn.system, user=turn.user).conversation
                        step_seconds.append(time.perf_counter() - start)
    return {
        "step": summarise_latency(step_seconds),
        "server": summarise_latency(server_seconds),
        "median_added_ms": round(1000 * float(np.median(np.subtract(server_seconds, step_seconds))), 2),
    }


async def measure_overload(port: int, dialogues: Sequence[Dialogue], rate: float, seconds: float) -> Figures:
    bodies = [body for body, _ in await replay_dialogues(port, dialogues, CLIENT_COUNT)]
    load = asyncio.create_task(send_at_rate(port, itertools.cycle(bodies), rate, seconds))
    memory = [await fetch_metric(port, "process_resident_memory_bytes")]
    for _ in range(_MEMORY_SAMPLE_COUNT):
        await asyncio.sleep(seconds / _MEMORY_SAMPLE_COUNT)
        memory.append(await fetch_metric(port, "process_resident_memory_bytes"))
    end = time.perf_counter()
    responses = await load
    accepted, rejected = select_seconds(responses, 200), select_seconds(responses, 503)
    return {
        "requests_per_second": round(len(responses) / seconds),
        "status_200": {"count": len(accepted)} | summarise_latency(accepted),
        "status_503": {"count": len(rejected)} | summarise_latency(rejected),
        "other_status_count": len(responses) - len(accepted) - len(rejected),
        "resident_megabytes": [round(size / 1e6, 1) for size in memory],
        "drain_seconds": round(time.perf_counter() - end, 2),
    }


async def run_benchmark(arguments: argparse.Namespace, port: int) -> Figures:
    tracker, corpus = Tracker.load(arguments.model, arguments.precision), Workload(arguments.data).load_corpus()
    dialogues = corpus.split("test")[: arguments.dialogues]
    normalised_dialogues = corpus.normalise_for(tracker.schema.normaliser).split("test")[: arguments.dialogues]
    tracker.warm_up()
    gc.freeze()  # a collection of the corpus would count as the server's latency

    eval_rates, server_rates, latencies = [], [], []
    for _ in range(arguments.rounds):
        eval_rates.append(measure_eval_rate(tracker, normalised_dialogues))
        rate, seconds = await measure_server_rate(port, dialogues)
        server_rates.append(rate)
        latencies += seconds
    eval_rate, server_rate = statistics.median(eval_rates), statistics.median(server_rates)
    sample = dialogues[:_SAMPLE_DIALOGUE_COUNT]
    one_client = await measure_one_client(port, tracker, sample)
    overload = await measure_overload(port, sample, OVERLOAD_FACTOR * server_rate, arguments.overload_seconds)
    recovered_rate, recovered_latencies = await measure_server_rate(port, dialogues)
    return {
        "turn_count": sum(len(dialogue.turns) for dialogue in dialogues),
        "eval_turns_per_second": round(eval_rate, 1),
        f"{CLIENT_COUNT}_clients": {
            "turns_per_second": round(server_rate, 1),
            "share_of_eval": round(server_rate / eval_rate, 3),
            **summarise_latency(latencies),
        },
        "one_client": one_client,
        "overload": overload,
        "after_overload": {"turns_per_second": round(recovered_rate, 1), **summarise_latency(recovered_latencies)},
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    add_data_argument(parser)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--dialogues", type=int, default=120, help="of the test split (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=1, help="rates are their median (default: %(default)s)")
    parser.add_argument("--overload-seconds", type=float, default=10)
    arguments = parser.parse_args(argv)
    with start_server(arguments.model, arguments.precision) as port:
        print(json.dumps(uvloop.run(run_benchmark(arguments, port)), indent=2))


if __name__ == "__main__":
    main()
