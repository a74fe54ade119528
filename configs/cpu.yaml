# A small encoder with the compact layout, for a laptop.
encoder: sentence-transformers/all-MiniLM-L6-v2
data: multiwoz-2.1
model:
  dropout: 0.05
train:
  epochs: 4
  min_steps: 750
  evaluations: 3
  batch_size: 64
  embedding_scale: 8.0
  masking: 0.1
  state_noise: {drop: 0.1, replace: 0.05, surplus: 0.1}
  value_swap: 0.5
  state_corruption: 0.2
  plain_epochs: 4  # so those two apply only to a small corpus, which `min_steps` repeats more often
  loss: {operation: 15.0, domain: 0.3}
optimiser:
  encoder: {rate: 4.0e-4, warmup: 0.06, weight_decay: 0.01}
  words: {rate: 2.0e-3, warmup: 0.06, weight_decay: 0.01}
  heads: {rate: 2.0e-3, warmup: 0.06}
  decoder: {rate: 2.0e-3, warmup: 0.06}
  graph: {rate: 1.0e-3, warmup: 0.06}
