import copy
import json

import pytest

from graphdst_jax import UserError
from graphdst_jax.convlab import ConvLabTracker
from graphdst_jax.data.multiwoz_protocol import SCHEMA
from graphdst_jax.slots import Slot
from graphdst_jax.state import flatten_state
from tests.helpers import CORPUS
from tests.serving.models import build_model, build_tracker, replace_schema

STATE_KEYS = {"user_action", "system_action", "belief_state", "booked", "request_state", "terminated", "history"}
CONVLAB_NAMES = {"pricerange": "price range", "leaveat": "leave at", "day": "book day", "people": "book people"}


def build_belief_state(step):
    state = flatten_state(step.state)
    return {Slot(s.domain, CONVLAB_NAMES.get(s.name, s.name)): state.get(s, "") for s in CORPUS.schema.slots}


def test_agent_with_interleaved_cached_sessions_gets_states_of_tracker():
    tracker, dst = build_tracker(), ConvLabTracker(build_tracker())
    dialogues = CORPUS.split("train")[:4]
    caches, conversations = [], [None] * len(dialogues)
    for _ in dialogues:
        dst.init_session()
        dst.state["history"].append(["sys", "null"])
        caches.append(dst.to_cache())
    for number in range(max(len(dialogue.turns) for dialogue in dialogues)):
        for index, turn in [(i, d.turns[number]) for i, d in enumerate(dialogues) if number < len(d.turns)]:
            dst = ConvLabTracker(tracker) if number % 2 else dst
            cache = copy.deepcopy(caches[index])
            dst.from_cache(caches[index])
            if number:
                dst.state["history"].append(["sys", turn.system])
            dst.state["history"].append(["user", turn.user])
            dst.state["user_action"] = turn.user
            state = dst.update(turn.user)

            step = tracker.step(conversations[index], system=turn.system, user=turn.user)
            assert flatten_state(state["belief_state"]) == build_belief_state(step)
            assert state is dst.state and state.keys() == STATE_KEYS and len(state["history"]) == 2 * number + 2
            assert caches[index] == cache
            caches[index], conversations[index] = json.loads(json.dumps(dst.to_cache())), step.conversation


def test_calls_without_agent_keep_history_and_edits():
    tracker, dst = build_tracker(), ConvLabTracker(build_tracker())
    first = tracker.step(user="a cheap hotel")
    assert flatten_state(dst.update("a cheap hotel")["belief_state"]) == build_belief_state(first)

    dst.state["belief_state"]["hotel"]["price range"] = "moderate"
    dst.state["belief_state"]["police"] = {"name": "Parkside"}
    second = tracker.step(
        first.conversation.corrected("hotel", "pricerange", "moderate"), system="where ?", user="north"
    )
    state = dst.update_turn("where ?", "north")
    assert flatten_state(state["belief_state"]) == build_belief_state(second) | {Slot("police", "name"): "Parkside"}

    cache = dst.to_cache()
    with pytest.raises(UserError, match="not dialogue acts"):
        dst.update([["inform", "hotel", "area", "north"]])
    assert dst.state == cache and cache["history"] == [["user", "a cheap hotel"], ["sys", "where ?"], ["user", "north"]]


def test_belief_state_has_convlab_names_only_for_multiwoz_slots():
    def get_belief_state(*slots):
        tracker = copy.copy(build_tracker())
        tracker.schema = replace_schema(build_model(), slots=slots).spec.schema
        return ConvLabTracker(tracker).state["belief_state"]

    multiwoz = get_belief_state(*SCHEMA.slots)
    assert multiwoz["taxi"] == {"arrive by": "", "departure": "", "destination": "", "leave at": ""}
    assert multiwoz["hospital"] == {"department": ""} and len(flatten_state(multiwoz)) == 31
    custom = get_belief_state(Slot("hotel", "day"), Slot("hotel", "book day"), Slot("bus", "leaveat"))
    assert custom == {"hotel": {"day": "", "book day": ""}, "bus": {"leaveat": ""}}
