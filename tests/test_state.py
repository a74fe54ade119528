from hypothesis import given
from hypothesis import strategies as st

from graphdst_jax.schema import Schema
from graphdst_jax.slots import Slot
from graphdst_jax.state import OPERATION_SETS, Change, apply_changes, compute_changes

SLOTS = tuple(Slot(domain, name) for domain in "ab" for name in "xyz")
states = st.dictionaries(st.sampled_from(SLOTS), st.sampled_from(["yes", "no", "dontcare", "north", "North"]))


@given(states, states, st.sampled_from(list(OPERATION_SETS.values())))
def test_applying_computed_changes_gives_target_state(first, second, operations):
    gold = {slot: (value,) for slot, value in second.items()}
    changes = compute_changes(first, gold, Schema(SLOTS, exact_match=True), operations)
    assert apply_changes(first, changes) == second
    assert changes.keys() == {slot for slot in SLOTS if first.get(slot) != second.get(slot)}
    assert {change.operation for change in changes.values()} <= set(operations)


def test_any_label_choice_carries_over_and_first_is_target():
    gold, schema = {SLOTS[0]: ("5 PM", "17:00")}, Schema(SLOTS)
    assert compute_changes({SLOTS[0]: "17:00"}, gold, schema) == compute_changes({SLOTS[0]: "5pm"}, gold, schema) == {}
    assert compute_changes({SLOTS[0]: "6"}, gold, schema) == {SLOTS[0]: Change("update", "5 PM")}
