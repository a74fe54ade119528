import pytest

from graphdst_jax.slots import Slot, SlotMatcher, canonicalise_slot

LEAVE_AT, BOOK_DAY = Slot("taxi", "leaveat"), Slot("hotel", "book day")


@pytest.mark.parametrize(
    "name", ["leaveAt", "leave at", " leave_at ", "semi-leaveAt", "taxi-leaveat", "ｌｅａｖｅａｔ"]
)
def test_spellings_share_a_canonical_slot(name):
    assert canonicalise_slot(Slot("Taxi", name)) == LEAVE_AT


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        (Slot("taxi", "leave"), LEAVE_AT),
        (Slot("hotel", "day"), BOOK_DAY),
        (Slot("HOTEL", "book-day"), BOOK_DAY),
        (Slot("train", "leaveat"), None),
        (Slot("hotel", "book"), None),
    ],
)
def test_matcher_finds_abbreviations_within_a_domain(spelling, expected):
    assert SlotMatcher([LEAVE_AT, BOOK_DAY]).find_slot(spelling) == expected


def test_matcher_prefers_closest_spelling_and_rejects_ties():
    day, other_spelling = Slot("hotel", "day"), Slot("hotel", "book_day")
    matcher = SlotMatcher([BOOK_DAY, day, other_spelling])
    assert matcher.find_slot(Slot("hotel", "Day")) == day
    assert matcher.find_slot(other_spelling) == other_spelling
    assert matcher.find_slot(Slot("hotel", "bookday")) is None
