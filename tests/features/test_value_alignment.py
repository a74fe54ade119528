import functools
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphdst_jax.features.detokenisation import Detokeniser, SourceText
from graphdst_jax.features.value_alignment import align_value
from graphdst_jax.features.vocabulary import Vocabulary
from graphdst_jax.schema import Schema
from graphdst_jax.weights.hub import Repository
from graphdst_jax.weights.pretrained_tokenizer import load_tokenizer
from tests.weights.tiny_encoders import write_tokenizer

KINDS = ["word-piece", "byte-level", "unigram"]
REAL = [
    pytest.param(name, marks=[pytest.mark.hub, pytest.mark.slow])
    for name in ("google-bert/bert-base-multilingual-cased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base")
]
spaced = st.lists(
    st.sampled_from(["Maple", "lodge", "Café", "Éclair", "Белая", "Гора", "9:15"]), min_size=1, max_size=3
)
contexts = st.sampled_from(["{} ; a", "a ; {}", "a ; called {}, in the north", "; {}?", "a\u00a0{}."])
cases = st.one_of(
    st.tuples(spaced.map(" ".join), contexts),
    st.tuples(st.text("北京金山", min_size=1, max_size=4), st.sampled_from(["我想住在{}", "{}我想", " ; 住{}住"])),
)


@functools.cache
def load_vocabulary(kind):
    if kind not in KINDS:
        return Vocabulary(load_tokenizer(Repository(kind), "BertTokenizer"))
    with tempfile.TemporaryDirectory() as directory:
        write_tokenizer(Path(directory), kind)
        return Vocabulary(load_tokenizer(Repository(directory), "PreTrainedTokenizer"))


def recover_value(vocabulary, ids, source):
    return Detokeniser(vocabulary, Schema(()), []).decode_value(
        ids, [0] * len(ids), [SourceText(source, len(source.ids))]
    )


@pytest.mark.parametrize("kind", [*KINDS, *REAL])
@given(case=cases)
def test_value_in_context_is_copyable_and_recovered_as_typed(kind, case):
    (value, context), vocabulary = case, load_vocabulary(kind)
    source = vocabulary.tokenise_text(context.format(value))
    ids = align_value(value.lower(), [source], vocabulary, ignore_case=True)
    if ids is None:  # bytes of neighbouring Chinese characters can share a token, so the value is generated
        assert value[0] in "北京金山" and kind in ("byte-level", "FacebookAI/roberta-base")
        ids = vocabulary.tokenise_value(value).ids
    else:
        assert any(source.ids[start : start + len(ids)] == ids for start in range(len(source.ids)))
    assert recover_value(vocabulary, ids, source) == value


def test_value_that_straddles_a_token_keeps_the_users_spelling():
    vocabulary = load_vocabulary("unigram")
    source = vocabulary.tokenise_text("องน้ำทอง")
    assert align_value("น้ำทอง", [source], vocabulary, ignore_case=True) is None
    assert recover_value(vocabulary, vocabulary.tokenise_value("น้ำทอง").ids, source) == "น้ำทอง"


@pytest.mark.parametrize("kind", KINDS)
def test_typed_special_tokens_stay_text(kind):
    vocabulary = load_vocabulary(kind)
    assert not set(vocabulary.get_ids("<s> </s> <mask> [SEP] [CLS]")) & (vocabulary.markers - {vocabulary.unk})


@pytest.mark.parametrize("kind", [*KINDS, *REAL])
@given(value=spaced.map(" ".join))
def test_value_copied_from_the_state_is_recovered_whole(kind, value):
    source = load_vocabulary(kind).tokenise_value(value)
    assert recover_value(load_vocabulary(kind), source.ids, source) == value
