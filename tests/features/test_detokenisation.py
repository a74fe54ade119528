import pytest

from graphdst_jax.features.detokenisation import Detokeniser, SourceText
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.schema import Schema

PIECES = "[PAD] [UNK] [CLS] [SEP] saint etienne cafe dickey s 5 30 ##pm 1 250 50 - ' : $ , . x ##x to not"


def decode_value(value, text, copied_from=(), labels=(), exact=False):
    vocabulary = Vocabulary.from_pieces(PIECES.split())
    tokenised = vocabulary.tokenise_text(text)
    source_texts = iter([SourceText(tokenised, len(tokenised.ids))])
    return Detokeniser(vocabulary, Schema((), exact_match=exact), labels).decode_value(
        vocabulary.get_ids(value), copied_from, source_texts
    )


@pytest.mark.parametrize("value", ["Saint-Étienne", "Dickey's", "5:30pm", "$1,250.50", "東京", "X" * 20, "Cafe\u0301"])
def test_decode_value_recovers_source_text(value):
    assert decode_value(value, f"to {value}, not 5") == value


def test_copy_positions_disambiguate_unknown_tokens():
    assert [decode_value("東京", "to 東京 not 大阪", source) for source in ([1, 2], [4, 5])] == ["東京", "大阪"]


def test_decode_value_falls_back_to_training_label():
    assert decode_value("dickey's", "to", labels=["Dickey's"]) == "Dickey's"
    assert decode_value("5:30", "5 : 30", labels=["5:30"], exact=True) == "5:30"
    assert decode_value("5:30pm", "to") == "5:30pm"
