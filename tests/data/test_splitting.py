import random

import pytest

from graphdst_jax.data import Corpus, Dialogue, Turn, load_corpus
from graphdst_jax.data.splitting import find_training_duplicates, hold_out_by_seed, hold_out_dialogues, require_no_leak
from graphdst_jax.errors import UserError
from graphdst_jax.schema import Schema

LONG_TEXT = "a table by the window " * 20


def build_dialogue(dialogue_id, text):
    return Dialogue(str(dialogue_id), [Turn("", text, {})])


def test_hold_out_ignores_order_and_keeps_copies_together():
    dialogues = [build_dialogue(index, f"{LONG_TEXT}{index % 20}") for index in range(40)]
    kept, held = hold_out_dialogues(dialogues, 0.25)
    assert (len(kept), len(held)) == (30, 10)
    assert {d.turns[0].user for d in kept}.isdisjoint(d.turns[0].user for d in held)
    assert hold_out_dialogues(dialogues[::-1], 0.25)[1] == held[::-1]
    with pytest.raises(UserError, match="two different dialogues"):
        hold_out_dialogues(dialogues[::20], 0.25)


def test_seeded_hold_out_equals_format_1():
    _, held = hold_out_by_seed([build_dialogue(index, "hi") for index in range(20)], 0.2, 3)
    assert [int(dialogue.id) for dialogue in held] == sorted(random.Random(3).sample(range(20), 4))


@pytest.mark.parametrize(("dev_id", "text"), [("A.json", "hi"), ("other", LONG_TEXT)])
def test_dev_copy_of_training_dialogue_is_rejected(dev_id, text):
    splits = {"train": [build_dialogue("a", text)], "dev": [build_dialogue(dev_id, text.upper())]}
    with pytest.raises(UserError, match=f"dev {dev_id} is train a"):
        require_no_leak(Corpus(Schema(()), splits))


def test_short_coincidence_is_only_counted(monkeypatch):
    logged = []
    monkeypatch.setattr("graphdst_jax.data.splitting.log.info", lambda _message, count: logged.append(count))
    splits = {"train": [build_dialogue("a", "hi")], "dev": [build_dialogue("a", "bye"), build_dialogue("b", "hi")]}
    require_no_leak(Corpus(Schema(()), splits))
    assert logged == [1]


def test_rare_copy_is_rejected_only_with_the_same_id():
    dev = [build_dialogue(index, f"{LONG_TEXT}{index}") for index in range(200)]
    require_no_leak(Corpus(Schema(()), {"train": [build_dialogue("other", f"{LONG_TEXT}0")], "dev": dev}))
    with pytest.raises(UserError, match="1 of 200"):
        require_no_leak(Corpus(Schema(()), {"train": dev[:1], "dev": dev}))


@pytest.mark.parametrize(("name", "copy_count"), [("multiwoz21-rebuilt.zip", 2), ("samples/convlab/woz", 0)])
def test_public_corpus_passes_leak_check(external_data_directory, name, copy_count):
    corpus = load_corpus(external_data_directory / name)
    require_no_leak(corpus)
    assert len(find_training_duplicates(corpus, "dev")[0]) == copy_count
