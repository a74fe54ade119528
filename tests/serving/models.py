"""A small untrained model whose changes depend on the text, the previous turn and the state."""

import bisect
import dataclasses
import functools

import msgspec
import numpy as np

from graphdst_jax import Tracker
from tests.helpers import CORPUS, build_random_model

UPDATES_PER_TURN = 3


@functools.cache
def build_model():
    model = build_random_model("scratch_encoder.num_hidden_layers=1", "model.max_length=128")
    model.params["decoder"]["gate"]["bias"][:] = 20  # generate: copying would give [NULL], the commonest input token
    # An untrained decoder never writes [EOS]. Only SOM-DST's mode accepts a value without it.
    spec = msgspec.structs.replace(model.spec, carry_decoder_state=True, max_value_length=2)
    return dataclasses.replace(model, spec=spec)


@functools.cache
def build_tracker():
    """Its update bias is searched for, so that the tests do not depend on the initial weights."""
    model = build_model()
    tracker, bias = Tracker(model, "float32"), model.params["operation_head"]["bias"]
    bias[[model.spec.operations.index(name) for name in ("delete", "dontcare")]] = -100
    turns = [(None, "", dialogue.turns[0].user) for dialogue in CORPUS.split("train")]

    def count_updates(update_bias):
        bias[model.spec.operations.index("update")] = update_bias
        tracker.predictor.engine.set_params(model.params)
        return sum(len(step.changes) for step in tracker.step_many(turns))

    candidates = np.linspace(-8, 8, 1024)
    count_updates(candidates[bisect.bisect(candidates, UPDATES_PER_TURN * len(turns), key=count_updates)])
    return tracker


def replace_schema(model, **changes):
    schema = msgspec.structs.replace(model.spec.schema, **changes)
    return dataclasses.replace(model, spec=msgspec.structs.replace(model.spec, schema=schema))
