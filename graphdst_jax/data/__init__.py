"""Reading, writing and describing corpora."""

from graphdst_jax.data.corpus import Corpus, Dialogue, Turn
from graphdst_jax.data.formats.native import write_corpus
from graphdst_jax.data.load import load_corpus

__all__ = ["Corpus", "Dialogue", "Turn", "load_corpus", "write_corpus"]
