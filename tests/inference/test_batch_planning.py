import dataclasses

import msgspec
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from graphdst_jax.features.graph import GraphBuilder
from graphdst_jax.features.layout import create_empty_turns
from graphdst_jax.inference.batch_planning import BatchPlanner
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from tests.helpers import (
    build_accelerator_hardware,
    build_random_model,
)


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.integers(1, 300), st.sampled_from([1, 3]), st.booleans(), st.booleans())
def test_planner_assigns_each_turn_once_within_capacity(seed, turn_count, device_count, is_cpu, minimal):
    rng, schema = np.random.default_rng(seed), Schema(tuple(Slot(f"d{i // 2}", f"s{i % 2}") for i in range(60)))
    spec = msgspec.structs.replace(build_random_model().spec, schema=schema)
    hardware = dataclasses.replace(build_accelerator_hardware(), is_cpu=is_cpu, devices=(None,) * device_count)
    turns = create_empty_turns(turn_count, 0, 60)
    turns.lengths[:] = rng.integers(63, rng.integers(64, 514), turn_count)
    turns.filled[:] = rng.random(turns.filled.shape) < rng.random((turn_count, 1)) ** 4
    planner, sizes = (
        BatchPlanner(spec, hardware, minimal),
        GraphBuilder(spec).topology.count_nodes_and_edges(turns.filled),
    )
    assigned = []
    for capacity, rows_by_device in planner.assign_turns(turns):
        assert capacity in planner.capacities and len(rows_by_device) == device_count
        for rows in rows_by_device:
            required = len(rows), turns.lengths[rows].max(initial=0), *sizes[rows].sum(axis=0)
            assert (np.array(required) <= capacity[:4]).all()
            assigned.extend(rows)
    assert sorted(assigned) == list(range(turn_count))
