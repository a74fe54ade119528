# A tiny encoder from scratch on generated dialogues. It needs no network.
data: demo
scratch_encoder: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 4, intermediate_size: 128}
model:
  dropout: 0.0
train:
  epochs: 3
  min_steps: 1200
  batch_size: 32
  length_buckets: 1
  loss: {operation: 5.0, domain: 0.3}
optimiser:
  encoder: {rate: 3.0e-3}
  words: {rate: 3.0e-3}
  heads: {rate: 3.0e-3}
  decoder: {rate: 5.0e-3}
  graph: {rate: 3.0e-3}
runtime:
  log_every: 100
