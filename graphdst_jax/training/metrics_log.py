"""metrics.jsonl, and the same figures for TensorBoard."""

from pathlib import Path
from typing import Any

import msgspec
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.summary import Writer

from graphdst_jax.run_layout import LOG, read_log
from graphdst_jax.utils.flattening import flatten_record
from graphdst_jax.utils.storage import write_file


class MetricsLog:
    """Appends records to both logs. Opening it discards the records after `step`, from which the run resumes."""

    def __init__(self, directory: Path, step: int) -> None:
        self._file = directory / LOG
        kept = [record for record in read_log(directory) if record["step"] <= step]
        write_file(self._file, msgspec.json.Encoder().encode_lines(kept))
        wall_times: dict[int, float] = {}
        for file in directory.glob("tensorboard/events.out.tfevents.*"):
            wall_times |= {event.step: event.wall_time for event in LegacyEventFileLoader(str(file)).Load()}
            file.unlink()
        self._writer = Writer(str(directory / "tensorboard"))
        for record in kept:
            self._add_scalars(record, wall_times.get(record["step"]))

    def write_record(self, kind: str, step: int, values: dict[str, Any]) -> None:
        """Log `values`. TensorBoard gets the floats among them, tagged `kind/name`."""
        record = {"kind": kind, "step": step} | values
        with self._file.open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")
        self._add_scalars(record)

    def close(self) -> None:
        """Flush TensorBoard's file."""
        self._writer.close()

    def _add_scalars(self, record: dict[str, Any], wall_time: float | None = None) -> None:
        for name, value in flatten_record(record).items():
            if isinstance(value, float):
                self._writer.add_scalar(f"{record['kind']}/{name}", value, record["step"], wall_time=wall_time)
