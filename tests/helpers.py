import contextlib
import dataclasses
import io
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from graphdst_jax.arrays import IGNORED, ForcedOutputs
from graphdst_jax.cli import main
from graphdst_jax.config import load_config
from graphdst_jax.data.demo import generate_demo_corpus
from graphdst_jax.features.examples import build_examples, make_batch
from graphdst_jax.features.featuriser import Featuriser
from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.runtime.devices import detect_hardware
from graphdst_jax.training.initialisation import build_initial_model
from graphdst_jax.utils.trees import flatten_params

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
CORPUS = generate_demo_corpus(sizes={"train": 12, "dev": 3, "test": 3})
SMALL = ["scratch_encoder={hidden_size: 16, num_attention_heads: 2, intermediate_size: 24}"]
TINY_SETTINGS = [
    *SMALL,
    "scratch_encoder.num_hidden_layers=1",
    "model={dropout: 0.1, attention_dropout: 0.1}",
    "model.max_length=128",  # inference then compiles one length, not two
    "train={epochs: 1, min_steps: 60, batch_size: 8, evaluations: 2}",
    "train={word_dropout: 0.1, slot_shuffle: 0.5, teacher_forcing: 0.5}",
    "runtime={log_every: 4, precision: float32}",
]
TINY = ["--config", "demo", "--set", *TINY_SETTINGS]


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_user_error(self, *words):
        assert self.status == 2, self
        assert "Traceback" not in self.err and not self.out, self.err
        for word in words:
            assert word in self.err, self.err
        return True


def run_cli(*arguments):
    """Run the command in this process."""
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    out.seek(0)
    return CommandResult(status, out.read(), err.getvalue())


def start_cli_process(*arguments, module="graphdst_jax", **options):
    """Run the command in a process of its own."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def wait_for_exit(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    return CommandResult(process.returncode, out, err)


def load_small_config(*settings):
    return load_config("demo", [*SMALL, "runtime.precision=float32", *settings])


def build_random_model(*settings, corpus=CORPUS):
    """Weights large enough, biases included, that a wrong term in any equation shows."""
    model = build_initial_model(load_small_config(*settings), corpus)
    rng = np.random.default_rng(0)
    for array in flatten_params(model.params).values():
        array += rng.normal(0, 0.15, array.shape).astype(np.float32)
    return model


def build_training_examples(model, corpus=CORPUS):
    return build_examples(corpus.split("train"), Featuriser(model.spec, model.vocabulary))


def build_batch(model, rows=range(12), shape=None):
    return make_batch(build_training_examples(model).take(np.array(rows)), GraphBuilder(model.spec), shape)


def build_unforced_outputs(turns):
    return ForcedOutputs(*np.full((2, *turns.filled.shape), IGNORED, np.int32))


def build_accelerator_hardware(**changes):
    """This host's first device, with the settings of a large GPU."""
    return dataclasses.replace(detect_hardware(jax.devices()[:1]), is_cpu=False, memory_bytes=60 * 10**9, **changes)


@contextlib.contextmanager
def record_compilations():
    """Yield a list that gains the name of each program that any thread compiles or loads from the persistent cache."""
    names = []

    def record_event(event, _seconds, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def iterate_equations(jaxpr):
    """Every equation of `jaxpr`, including those of nested programs."""
    for equation in jaxpr.eqns:
        yield equation
        for nested in jaxprs_in_params(equation.params):
            yield from iterate_equations(nested)


def find_feed_forward_products(traced):
    """The encoder's products that have an axis of the intermediate size in SMALL."""
    return [
        equation
        for equation in iterate_equations(traced.jaxpr.jaxpr)
        if equation.primitive.name == "dot_general"
        and "bert/encoder" in str(equation.source_info.name_stack)
        and "graph" not in str(equation.source_info.name_stack)
        and any(24 in variable.aval.shape for variable in equation.invars + equation.outvars)
    ]


def write_lines(file, *records):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def read_lines(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def read_directory(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def assert_trees_close(actual, expected, tolerance):
    actual, expected = flatten_params(actual), flatten_params(expected)
    assert actual.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(actual[path], expected[path], rtol=0, atol=tolerance, err_msg=path)
