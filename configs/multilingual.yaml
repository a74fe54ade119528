# `cpu`, with a small encoder that reads about 100 languages.
extends: cpu
encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
optimiser:
  encoder: {rate: 2.0e-4}  # it has twice as many blocks
