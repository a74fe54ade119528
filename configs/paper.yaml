# The paper's model, with SOM-DST's recipe. Dev accuracy stays near zero for the first two epochs.
encoder: google-bert/bert-base-uncased
data: multiwoz-2.1
model:
  layout: spelled
  max_length: 256
  attention_dropout: 0.1
train:
  epochs: 30
  evaluations: 30
  batch_size: 32
  batch_by_length: false
  word_dropout: 0.1
  slot_shuffle: 0.5
  teacher_forcing: 0.5
  operation_priors: false
optimiser:
  encoder: {rate: 4.0e-5, warmup: 0.1, weight_decay: 0.01}
  heads: {rate: 4.0e-5, warmup: 0.1, weight_decay: 0.01}
  decoder: {rate: 1.0e-4, warmup: 0.1}
  graph: {rate: 1.0e-3, warmup: 0.0}
  # SOM-DST's two optimisers both step the word embedding, and only the encoder's decays it: 0.01 * 4 / 14.
  words: {rate: 1.4e-4, warmup: 0.1, weight_decay: 0.002857}
  clip_norm: null
