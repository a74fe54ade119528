"""Generated dialogues, so that training and evaluation run with no network."""

import random
from typing import NamedTuple

from graphdst_jax.data.corpus import Corpus, Dialogue, Turn
from graphdst_jax.schema import DONTCARE, Schema
from graphdst_jax.slots import Slot
from graphdst_jax.state import State, to_labels


class _SlotTemplates(NamedTuple):
    """The phrases and values of one slot."""

    noun: str
    phrases: list[str]
    values: list[str]


def _combine_names(firsts: str, seconds: str) -> list[str]:
    return [f"{first} {second}" for first in firsts.split() for second in seconds.split()]


_AREA = _SlotTemplates(
    "area", ["in the {}", "on the {} side", "somewhere in the {}"], ["north", "south", "east", "west", "centre"]
)
_PRICE = _SlotTemplates(
    "price", ["with {} prices", "in the {} range", "that is {}"], ["cheap", "moderate", "expensive"]
)
_DAY = _SlotTemplates(
    "day", ["on {}", "for {}", "this {}"], ["monday", "tuesday", "wednesday", "thursday", "friday", "sunday"]
)
_PEOPLE = _SlotTemplates("group size", ["for {} people", "for a party of {}"], [str(count) for count in range(2, 9)])
_FOOD = _SlotTemplates(
    "food", ["serving {} food", "with {} cooking"], ["thai", "greek", "indian", "french", "modern british"]
)
_TIME = _SlotTemplates(
    "time", ["at {}", "leaving at {}"], [f"{hour}:{minute}" for hour in range(8, 20) for minute in (15, 30, 45)]
)
_HOTELS = _combine_names("maple harbour willow granite amber clover", "lodge inn court")
_RESTAURANTS = _combine_names("golden little blue rustic jade copper", "spoon kitchen table")
_PLACES = ["the station", "the airport", "city hall", "the old museum", "river park", "the market"]
_TEMPLATES = {
    "hotel": {
        "area": _AREA,
        "day": _DAY,
        "name": _SlotTemplates("name", ["called {}", "named {}"], _HOTELS),
        "pricerange": _PRICE,
    },
    "restaurant": {
        "area": _AREA,
        "food": _FOOD,
        "name": _SlotTemplates("name", ["called {}", "named {}"], _RESTAURANTS),
        "people": _PEOPLE,
    },
    "taxi": {
        "departure": _SlotTemplates("pickup point", ["from {}", "starting from {}"], _PLACES),
        "destination": _SlotTemplates("destination", ["to {}", "going to {}"], _PLACES),
        "leaveat": _TIME,
    },
}
SCHEMA = Schema(tuple(Slot(domain, name) for domain, templates in _TEMPLATES.items() for name in templates))
_SPLIT_SIZES = {"train": 3000, "dev": 100, "test": 200}


def generate_demo_corpus(sizes: dict[str, int] = _SPLIT_SIZES) -> Corpus:
    """Generate distinct dialogues for each split of `sizes`, from a fixed seed."""
    rng = random.Random(0)
    splits: dict[str, list[Dialogue]] = {split: [] for split in sizes}
    seen = set()  # so that no test dialogue repeats a training one
    for split, dialogues in splits.items():
        while len(dialogues) < sizes[split]:
            turns = _DialogueGenerator(rng).generate_turns()
            if (script := tuple((turn.system, turn.user) for turn in turns)) not in seen:
                seen.add(script)
                dialogues.append(Dialogue(f"demo-{split}-{len(dialogues)}", turns))
    return Corpus(SCHEMA, splits)


class _DialogueGenerator:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.state: State = {}
        self.turns: list[Turn] = []
        self.domain = ""

    def generate_turns(self) -> list[Turn]:
        domains = self.rng.sample(["hotel", "restaurant"], self.rng.randint(1, 2))
        for self.domain in domains + ["taxi"] * (self.rng.random() < 0.6):  # noqa: B020
            self.open_domain()
            for _ in range(self.rng.randint(0, 2)):
                moves = [self.answer_question, self.respond_to_offer, self.change_value, self.delete_value]
                self.rng.choices(moves, weights=[4, 2, 2, 1])[0]()
        self.append_turn(
            self.choose_acknowledgement(),
            self.choose_phrase("no , thank you", "that is all , goodbye", "thanks for your help"),
        )
        return self.turns

    def open_domain(self) -> None:
        requests = [
            self.request_value(slot) for slot in self.rng.sample(self.list_slots(filled=False), self.rng.randint(1, 2))
        ]
        opening = self.choose_phrase("i need a {}", "i am looking for a {}", "can you find me a {}", "please book a {}")
        self.append_turn(
            self.choose_acknowledgement() if self.turns else "", " ".join([opening.format(self.domain), *requests])
        )

    def answer_question(self) -> None:
        if empty := self.list_slots(filled=False):
            slot = self.rng.choice(empty)
            question = self.choose_phrase("what {} would you like for the {} ?", "which {} do you want for the {} ?")
            if self.domain != "taxi" and self.rng.random() < 0.3:
                self.state[slot] = DONTCARE
                answer = self.choose_phrase("i do not mind", "it does not matter", "any is fine")
            else:
                answer = self.choose_phrase("{} please", "i would like one {}", "{}").format(self.request_value(slot))
            self.append_turn(question.format(self.get_templates(slot).noun, self.domain), answer)

    def respond_to_offer(self) -> None:
        if (slot := Slot(self.domain, "name")) in self.list_slots(filled=False):
            name = self.rng.choice(self.get_templates(slot).values)
            offer = self.choose_phrase("how about the {} {} ?", "i can recommend the {} {}").format(self.domain, name)
            if self.rng.random() < 0.75:
                self.state[slot] = name
                self.append_turn(offer, self.choose_phrase("yes , that sounds good", "great , i will take it"))
            else:
                self.append_turn(offer, self.choose_phrase("no , not that one", "i would rather not"))

    def change_value(self) -> None:
        if filled := self.list_slots(filled=True):
            request = self.choose_phrase("actually , i want the {} {}", "sorry , make that a {} {} instead")
            self.append_turn(
                self.choose_acknowledgement(), request.format(self.domain, self.request_value(self.rng.choice(filled)))
            )

    def delete_value(self) -> None:
        if filled := self.list_slots(filled=True):
            slot = self.rng.choice(filled)
            del self.state[slot]
            request = self.choose_phrase("forget the {} {}", "please drop the {} {} i gave you")
            self.append_turn(self.choose_acknowledgement(), request.format(self.domain, self.get_templates(slot).noun))

    def request_value(self, slot: Slot) -> str:
        """Give `slot` a value, and return the words that ask for it."""
        templates = self.get_templates(slot)
        spoken = self.state[slot] = self.rng.choice(templates.values)
        venue = Slot({"departure": "hotel", "destination": "restaurant"}.get(slot.name, ""), "name")
        if self.state.get(venue, DONTCARE) != DONTCARE and self.rng.random() < 0.7:
            spoken, self.state[slot] = f"the {venue.domain}", self.state[venue]
        return self.rng.choice(templates.phrases).format(spoken)

    def list_slots(self, filled: bool) -> list[Slot]:
        return [slot for slot in SCHEMA.slots if slot.domain == self.domain and (slot in self.state) == filled]

    def get_templates(self, slot: Slot) -> _SlotTemplates:
        return _TEMPLATES[slot.domain][slot.name]

    def choose_acknowledgement(self) -> str:
        return self.choose_phrase("done . anything else ?", "i have noted that", "can i help with more ?")

    def choose_phrase(self, *choices: str) -> str:
        return self.rng.choice(choices)

    def append_turn(self, system: str, user: str) -> None:
        self.turns.append(Turn(system, user, to_labels(self.state), self.domain))
