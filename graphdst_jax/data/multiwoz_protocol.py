"""The slots, turns and label corrections under which MultiWOZ figures are published."""

import functools
import re
from collections.abc import Sequence

from graphdst_jax.data.normalise import join_numbers, normalise_label, normalise_text
from graphdst_jax.data.raw import RawDialogue
from graphdst_jax.errors import UserError
from graphdst_jax.schema import Normaliser, Schema, is_empty_value
from graphdst_jax.slots import Slot, canonicalise_name, canonicalise_slot

MAX_WORDS = 50
MAX_FOREIGN_SLOT_SHARE = 0.01
MAX_NON_ASCII_SHARE = 0.25
UNTRACKED_LABELS = "labels of the untracked slot"
UNTRACKED_DOMAINS = ("bus", "hospital", "police")

_MULTIWOZ_ID = re.compile(r"(S?SNG|P?MUL|WOZ)[0-9]+", re.IGNORECASE)
_UNTRACKED_SLOTS = (Slot("train", "bookticket"), Slot("train", "ticket"))  # in a few official dialogues
_SLOT_NAMES = {
    "attraction": "area, name, type",
    "hotel": "area, book day, book people, book stay, internet, name, parking, pricerange, stars, type",
    "restaurant": "area, book day, book people, book time, food, name, pricerange",
    "taxi": "arriveby, departure, destination, leaveat",
    "train": "arriveby, book people, day, departure, destination, leaveat",
}
SCHEMA = Schema(
    tuple(Slot(domain, name) for domain, names in _SLOT_NAMES.items() for name in names.split(", ")),
    normaliser="multiwoz",
    exact_match=True,
)


def _invert_corrections(wrong_by_right: dict[str, str]) -> dict[str, str]:
    return {wrong: right for right, wrongs in wrong_by_right.items() for wrong in wrongs.split(", ")}


_IN_ANY_SLOT = _invert_corrections({
    "guest house": "guesthouse, guesthouses, guest",
    "multiple sports": "mutiple sports, mutliple sports, sports",
    "swimming pool": "swimmingpool, pool",
    "concert hall": "concerthall, concert",
    "nightclub": "night club",
    "museum": "mus, musuem",
    "architecture": "ol, architectural",
    "college": "colleges, coll",
    "church": "churches",
    "centre": "center, center of town, near city center, cen, ce, town center, centre of cambridge, city center, "
    "scentre, town centre, in town, centre of town",
    "north": "in the north, north part of town",
    "east": "east side, east area",
    "west": "west part of town",
    "south": "the south",
    "moderate": "mode, mo, moderate -ly",
    "friday": "next friday",
    "monday": "monda",
    "free": "free parking",
    "yes": "free internet, y",
    "no": "n, does not",
    "4": "4 star, 4 stars",
    "3": "3 .",
    "dontcare": "any, does not care",
    "": "none, not, not men, not mentioned, not mendtioned, fun, art, cb30aq, 0 star rarting",
})  # fmt: skip
# Applied second, to each slot whose "domain-name" ends with the key.
_IN_SOME_SLOTS = {
    "hotel-type": _invert_corrections({
        "": "nigh, moderate -ly priced, bed and breakfast, centre, venetian, intern, a cheap -er hotel",
        "hotel": "hotel with free parking and free wifi, 4, 3 star hotel",
    }),
    "hotel-internet": {"4": "", "free": "yes"},
    "hotel-pricerange": {"2": ""},
    "attraction-type": _invert_corrections({"": "gastropub, la raza, galleria, gallery, science, m"}),
    "area": {"moderate": "", "no": "north", "we": "west", "cent": "centre"},
    "day": {"t": "", "no": "", "we": "wednesday"},
    "pricerange": {"ch": "cheap"},
    "restaurant-area": _invert_corrections({"": "stansted airport, cambridge, silver street"}),
    "attraction-area": _invert_corrections({"": "norwich, ely, museum, same area as hotel"}),
}  # fmt: skip
_BY_SLOT = {
    slot: {
        wrong: right
        for end, table in _IN_SOME_SLOTS.items()
        if str(slot).endswith(end)
        for wrong, right in table.items()
    }
    for slot in SCHEMA.slots
}


def is_multiwoz_id(dialogue_id: str) -> bool:
    """Whether `dialogue_id` starts as MultiWOZ's ids do."""
    return bool(_MULTIWOZ_ID.match(dialogue_id))


def has_protocol_slots(schema: Schema) -> bool:
    """Whether `schema` has exactly the protocol's 30 slots."""
    return schema.slot_index.keys() == SCHEMA.slot_index.keys()


def is_untracked_slot(slot: Slot) -> bool:
    """Whether `slot` is one that MultiWOZ annotates and the protocol leaves out."""
    return canonicalise_slot(slot).domain in UNTRACKED_DOMAINS or canonicalise_slot(slot) in _UNTRACKED_SLOTS


def detect_protocol(dialogues: Sequence[RawDialogue], is_multiwoz_layout: bool) -> bool:
    """Whether the protocol applies to `dialogues`. Raises UserError, naming --protocol, if that is ambiguous."""
    other_ids = [dialogue.id for dialogue in dialogues if not is_multiwoz_id(dialogue.id)]
    has_only_other_ids = len(other_ids) == len(dialogues)
    if any(dialogue.has_list_values for dialogue in dialogues) or (has_only_other_ids and not is_multiwoz_layout):
        return False
    differences = _describe_differences(dialogues)
    if has_only_other_ids and differences:
        return False
    if other_ids:
        differences.append(f"{len(other_ids):,} have other ids, such as {other_ids[0]}")
    if differences:
        raise UserError(
            f"it resembles MultiWOZ, but of its {len(dialogues):,} dialogues {'; '.join(differences)}. Give "
            "--protocol none to read it as it is, or --protocol multiwoz for MultiWOZ's 30 slots, filters and "
            "label corrections"
        )
    return True


def _describe_differences(dialogues: Sequence[RawDialogue]) -> list[str]:
    is_foreign = functools.cache(lambda slot: not SCHEMA.find_slot(slot) and not is_untracked_slot(slot))
    foreign_slots, non_ascii_count = [], 0
    for dialogue in dialogues:
        labels = {label for turn in dialogue.turns for label in turn.labels or ()}
        if slots := [slot for slot, choices in labels if is_foreign(slot) and not all(map(is_empty_value, choices))]:
            foreign_slots.append(min(slots))
        text = "".join(dialogue.list_utterances())
        non_ascii_count += not (text.isascii() or normalise_text(text, "multiwoz").isascii())
    differences = []
    if len(foreign_slots) > MAX_FOREIGN_SLOT_SHARE * len(dialogues):
        differences.append(f"{len(foreign_slots):,} have other slots, such as {foreign_slots[0]}")
    if non_ascii_count > MAX_NON_ASCII_SHARE * len(dialogues):
        differences.append(f"{non_ascii_count:,} have text that is not ASCII")
    return differences


def find_exclusion_reason(dialogue: RawDialogue) -> str | None:
    """Why the protocol leaves out a dialogue of `data.json`, whose text is normalised. None if it does not."""
    texts = dialogue.list_utterances()
    if dialogue.unanswered is not None:
        return "dialogues with an odd number of utterances"
    if any(text.count(" ") >= MAX_WORDS and join_numbers(text).count(" ") >= MAX_WORDS for text in texts):
        return f"dialogues with an utterance of over {MAX_WORDS} words"
    if not all(text.isascii() for text in texts):
        return "dialogues with text that is not ASCII"
    return None


@functools.lru_cache(maxsize=2**6)
def is_tracked_domain(domain: str) -> bool:
    """Whether `domain` is one of the protocol's five."""
    return canonicalise_name(domain) in SCHEMA.domains


def correct_label(slot: Slot, value: str, normaliser: Normaliser) -> str:
    """The label of a tracked `slot`, normalised and with known errors corrected. Blank if it is no value."""
    value = value if normaliser == "none" else normalise_label(value, normaliser)
    value = _IN_ANY_SLOT.get(value, value)
    return _BY_SLOT[slot].get(value, value)
