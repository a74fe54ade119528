import pytest

from graphdst_jax.data import Dialogue, Turn
from graphdst_jax.evaluation.analysis import analyse, infer_tracked_turns
from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.state import GraphView, TrackedTurn

AREA, DAY, TO = Slot("hotel", "area"), Slot("hotel", "day"), Slot("taxi", "to")


def test_analysis_classifies_known_errors():
    gold = [{AREA: "north"}, {AREA: "north", DAY: "fri"}, {AREA: "south", DAY: "fri"}, {AREA: "south", DAY: "dontcare"}]
    predicted = [{AREA: "east"}, {AREA: "east"}, {AREA: "east", TO: "ely"}, {AREA: "South", DAY: "fri"}]
    dialogue = Dialogue("d", [Turn("", "", {slot: (value,) for slot, value in state.items()}) for state in gold])
    schema = Schema((AREA, DAY, TO))
    analysis = analyse([dialogue], [infer_tracked_turns(predicted, schema)], schema)
    assert analysis.errors[0] == [
        {AREA: "wrong value"},
        {AREA: "inherited", DAY: "wrong operation"},
        {AREA: "wrong operation", DAY: "inherited", TO: "wrong operation"},
        {DAY: "wrong operation"},
    ]
    assert analysis.error_counts == {"wrong operation": 4, "wrong value": 1, "inherited": 2}
    assert analysis.slot_error_rates == {AREA: 3 / 4, DAY: 3 / 4, TO: 1 / 4}
    assert analysis.missed_updates == {AREA: 1, DAY: 1} and analysis.surplus_updates == {TO: 1}
    assert analysis.confusions == {
        (AREA, "north", "east"): 1,
        (AREA, "south", "east"): 1,
        (DAY, "fri", None): 1,
        (DAY, "dontcare", "fri"): 1,
        (TO, None, "ely"): 1,
    }
    assert analysis.by_graph_size == {0: (0, 1), 2: (0, 1), 3: (0, 2)}
    assert analyse([dialogue], [infer_tracked_turns(gold, schema)], schema).by_turn == dict.fromkeys(
        [1, 2, 3, 4], (1, 1)
    )


def test_gate_statistics_equal_known_values():
    turns = [TrackedTurn({}, {}, {}, GraphView({AREA: percent / 100}, {}, {})) for percent in range(101)]
    analysis = analyse([Dialogue("d", [Turn("", "", {})] * 101)], [turns], Schema((AREA, DAY)))
    assert analysis.gates == {AREA: pytest.approx((0.5, 0.05, 0.95, 101))}
