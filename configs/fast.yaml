# BERT-base with the compact layout, for a GPU or TPU.
extends: cpu
encoder: google-bert/bert-base-uncased
model:
  dropout: 0.1
train:
  min_steps: 1000
  evaluations: 4
  length_buckets: 5
  embedding_scale: 4.0  # the decoder's products run over twice the width
  masking: 0.15
  state_noise: {drop: 0.25, replace: 0.1, surplus: 0.25}
optimiser:
  encoder: {rate: 1.5e-4}
  layer_decay: 0.9
  words: {rate: 5.0e-4}
  heads: {rate: 1.0e-3}
  decoder: {rate: 1.0e-3}
