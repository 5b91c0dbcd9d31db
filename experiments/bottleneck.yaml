description: >-
  Two encoder-decoders of one size learn to reverse up to 32 digits. One must pass the whole input through a single
  vector, and fails as the input grows. The other's decoder attends to all of the encoder's states.
model: {name: encoder_decoder, encoder: bidirectional, hidden: 32}
task: {name: reverse, vocab: 10}
train:
  lengths: 1..32
  steps: 3000
  lr: 1e-2
  schedule: cosine
eval:
  lengths: [2, 4, 8, 12, 16, 24, 32]
seeds: 3
variants:
  one vector: {model.context: vector}
  attention: {model.context: attention}
