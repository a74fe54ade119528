"""A word-level state tracker for ConvLab-3's agents. It does not import ConvLab."""

import copy
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphdst_jax.data.multiwoz_protocol import SCHEMA as MULTIWOZ_SCHEMA
from graphdst_jax.errors import UserError
from graphdst_jax.inference.conversation import Conversation
from graphdst_jax.inference.tracker import Tracker
from graphdst_jax.slots import CONVLAB_NAMES, Slot
from graphdst_jax.state import flatten_state, nest_state

ConvLabState = dict[str, Any]

_HOSPITAL_SLOT = Slot("hospital", "department")  # in ConvLab's MultiWOZ state, but not in the published protocol
_SYSTEM_SPEAKERS = ("sys", "system")


class ConvLabTracker:
    """ConvLab-3's DST interface. `state` is all that it remembers, so an agent may cache, replace or edit it.

    Args:
        model: A `Tracker`, or the path that `Tracker.load` takes.
        load_options: Further arguments of `Tracker.load`.
    """

    def __init__(self, model: Tracker | str | Path, **load_options: Any) -> None:
        self.tracker = model if isinstance(model, Tracker) else Tracker.load(model, **load_options)
        self.info_dict: dict[str, Any] = {}  # ConvLab's agent warns about a module without it
        self._spellings = _build_convlab_spellings(self.tracker.schema.slots)
        self.init_session()

    def init_session(self) -> None:
        """Start a conversation."""
        has_multiwoz_slots = all(map(self.tracker.schema.find_slot, MULTIWOZ_SCHEMA.slots))
        slots = [*self._spellings.values(), *([_HOSPITAL_SLOT] if has_multiwoz_slots else [])]
        self.state: ConvLabState = {
            "user_action": [],
            "system_action": [],
            "belief_state": nest_state(dict.fromkeys(slots, "")),
            "booked": {},
            "request_state": {},
            "terminated": False,
            "history": [],
        }

    def update(self, user_utterance: str) -> ConvLabState:
        """Track a user turn, which is appended to `history` unless it already ends it. Returns `state`."""
        history = self.state["history"]
        is_appended = bool(history) and history[-1][0] not in _SYSTEM_SPEAKERS and history[-1][1] == user_utterance
        return self._track_utterances([] if is_appended else [["user", user_utterance]])

    def update_turn(self, sys_utt: str | None, user_utt: str) -> ConvLabState:
        """Append both utterances to `history`, and track them. Returns `state`."""
        return self._track_utterances([*([["sys", sys_utt]] if sys_utt else []), ["user", user_utt]])

    def to_cache(self, *_args: Any, **_kwargs: Any) -> ConvLabState:
        """A copy of `state`."""
        return copy.deepcopy(self.state)

    def from_cache(self, state: ConvLabState, *_args: Any, **_kwargs: Any) -> None:
        """Continue from a copy of `state`."""
        self.state = copy.deepcopy(state)

    def _track_utterances(self, new_utterances: list[list[str]]) -> ConvLabState:
        *earlier_turns, (system, user) = _pair_utterances([*self.state["history"], *new_utterances])
        # Slots that the model lacks belong to the agent's other modules, and keep their values.
        values, find_slot = flatten_state(self.state["belief_state"]), self.tracker.schema.find_slot
        tracked_values = {slot: value for slot, value in values.items() if find_slot(slot)}
        conversation = Conversation(nest_state(tracked_values), earlier_turns[-1] if earlier_turns else None)
        state = flatten_state(self.tracker.step(conversation, system=system, user=user).state)
        values = {slot: value for slot, value in values.items() if slot not in tracked_values}
        values |= {spelling: state.get(slot, "") for slot, spelling in self._spellings.items()}
        self.state["belief_state"] = nest_state(values)
        self.state["history"] += new_utterances
        return self.state


def _build_convlab_spellings(slots: Sequence[Slot]) -> dict[Slot, Slot]:
    """ConvLab's spelling of each MultiWOZ slot. Any other slot, and two that would share one, keep their own."""
    matches = {slot: MULTIWOZ_SCHEMA.find_slot(slot) for slot in slots}
    counts = Counter(matches.values())
    return {
        slot: Slot(match.domain, CONVLAB_NAMES.get(match.name, match.name)) if match and counts[match] == 1 else slot
        for slot, match in matches.items()
    }


def _pair_utterances(history: Sequence[Sequence[Any]]) -> list[tuple[str, str]]:
    """Each user utterance, with what the system said since the one before it."""
    turns: list[tuple[str, str]] = []
    system_texts: list[str] = []
    for index, (speaker, text) in enumerate(history):
        if not isinstance(text, str):
            raise UserError(
                f"history[{index}] holds a {type(text).__name__}, but this tracker reads text, not dialogue acts: "
                "give the agent nlu=None and an NLG"
            )
        if speaker not in _SYSTEM_SPEAKERS:
            turns.append((" ".join(system_texts), text))
            system_texts = []
        elif turns or text != "null":  # the agent starts a session with the dummy ["sys", "null"]
            system_texts.append(text)
    return turns
