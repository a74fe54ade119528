"""A tokenizer of any kind, and the marker tokens that text can never produce."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer, models, normalizers, pre_tokenizers

from graphdst_jax.errors import UserError

SPECIAL_TOKENS = ("[PAD]", "[SLOT]", "[NULL]", "[EOS]", "[UNK]", "[CLS]", "[SEP]")
# Unknown, start, separator, mask and padding, as BERT and as RoBERTa spell them.
_SPECIAL_TOKEN_STYLES = (("[UNK]", "[CLS]", "[SEP]", "[MASK]", "[PAD]"), ("<unk>", "<s>", "</s>", "<mask>", "<pad>"))
_WORD_START = "\u2581"  # SentencePiece's token for a space that no longer piece begins with


class TokenisedText(NamedTuple):
    """A text and its token ids."""

    text: str
    ids: list[int]
    encoding: Encoding  # for the character offsets, which are costly to fetch and seldom needed

    def get_offsets(self) -> list[tuple[int, int]]:
        """The span of characters that each of `ids` covers. It may begin with a space."""
        return self.encoding.offsets[len(self.encoding) - len(self.ids) :]


class Vocabulary:
    """A tokenizer, with ids for the markers. Raises UserError if it lacks BERT's or RoBERTa's special tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # a typed "[SEP]" stays text
        self.tokenizer = tokenizer
        ids = tokenizer.get_vocab()
        style = next((names for names in _SPECIAL_TOKEN_STYLES if ids.keys() >= set(names[:3])), None)
        if style is None:
            raise UserError("the vocabulary has neither [UNK], [CLS] and [SEP], nor <unk>, <s> and </s>")
        self.unk, self.cls, self.sep = (ids[name] for name in style[:3])
        self.mask = ids.get(style[3], self.unk)
        # The markers take over BERT's unused rows, as in SOM-DST, or else new rows at the end.
        end = max(ids.values()) + 1
        unused = sorted(index for token, index in ids.items() if re.fullmatch(r"\[unused[0-9]+\]", token))
        spare = iter(unused) if len(unused) >= 3 else count(end)
        self.slot, self.null, self.eos = (
            ids[name] if name in ids else next(spare) for name in ("[SLOT]", "[NULL]", "[EOS]")
        )
        self.size = max(end - 1, self.slot, self.null, self.eos) + 1
        self.markers = frozenset(
            [self.slot, self.null, self.eos, *unused, *(ids[name] for name in style if name in ids)]
        )
        self._word_start = ids.get(_WORD_START) if isinstance(tokenizer.model, models.Unigram) else None
        self._is_word_piece = isinstance(tokenizer.model, models.WordPiece)
        # Otherwise a value's ids depend on its case, or on the characters around it.
        self.is_context_free = self._is_word_piece and self.get_ids("A") == self.get_ids("a")

    @classmethod
    def from_pieces(cls, pieces: Sequence[str]) -> "Vocabulary":
        """An uncased BERT vocabulary, from the lines of a vocab.txt."""
        tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return cls(tokenizer)

    @classmethod
    def from_texts(cls, texts: Iterable[str], size: int) -> "Vocabulary":
        """Characters, then the commonest words. The library's trainer is not deterministic, so it is not used."""
        text = normalizers.BertNormalizer().normalize_str
        split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
        words = Counter(word for line in dict.fromkeys(texts) for word, _ in split(text(line)))
        characters = [prefix + character for character in sorted({*"".join(words)}) for prefix in ("", "##")]
        pieces = dict.fromkeys([*SPECIAL_TOKENS, *characters, *(word for word, _ in words.most_common())])
        return cls.from_pieces(list(pieces)[:size])

    def tokenise_texts(self, texts: Sequence[str]) -> list[TokenisedText]:
        """Tokenise `texts` in parallel, without special tokens."""
        encodings = self.tokenizer.encode_batch(texts, add_special_tokens=False)
        return [self._wrap_encoding(text, encoding) for text, encoding in zip(texts, encodings, strict=True)]

    def tokenise_text(self, text: str) -> TokenisedText:
        """Tokenise one text on the calling thread."""
        return self._wrap_encoding(text, self.tokenizer.encode(text, add_special_tokens=False))

    def tokenise_value(self, value: str) -> TokenisedText:
        """Tokenise a value that stands alone, as in the state."""
        tokenised = self.tokenise_text(value)
        return tokenised._replace(ids=self.strip_word_start(tokenised.ids))

    def strip_word_start(self, ids: list[int]) -> list[int]:
        """`ids` without a leading token for a space, which text in a script without spaces does not have."""
        return ids[1:] if len(ids) > 1 and ids[0] == self._word_start else ids

    def get_ids(self, text: str) -> list[int]:
        """The token ids of `text`, without special tokens."""
        return self.tokenise_text(text).ids

    def join_pieces(self, ids: Iterable[int]) -> str:
        """Join `ids` into text. Word pieces are joined as SOM-DST does."""
        if not self._is_word_piece:
            return self.tokenizer.decode(list(ids)).strip()
        pieces = (self.tokenizer.id_to_token(index) or "[UNK]" for index in ids)
        return " ".join(pieces).replace(" ##", "").replace(" : ", ":")

    def _wrap_encoding(self, text: str, encoding: Encoding) -> TokenisedText:
        ids = encoding.ids
        if self._word_start is not None and "<" in text:  # a Unigram model has "<s>" among its ordinary pieces
            ids = [self.unk if index in self.markers else index for index in ids]
        return TokenisedText(text, ids, encoding)
