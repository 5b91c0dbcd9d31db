description: >-
  How much does each kind of memory recall for its bytes of state? Each is the mixer of one block of width 32, at two
  sizes, with the same training. All use the block's convolution, which adds 384 bytes to every state. The training is
  short, so a low score can also mean that a memory is slow to learn.
model: {name: blocks, layers: 1, hidden: 32, mlp: 0}
task: {name: mqar, keys: 16, values: 16, spacing: 1}
train:
  lengths: 2..8
  curriculum: 1250
  steps: 2500
  batch: 32
  optimizer: adamw
  weight_decay: 0.1
  lr: 2e-2
  warmup: 100
  schedule: cosine
  validate: {every: 500}
  early_stop: false
eval:
  lengths: [4, 8, 16]
  samples: 512
seeds: 1
sweep:
  model.mixer:
    # A vector.
    - {name: rnn, hidden: 16}
    - {name: rnn, hidden: 64}
    - {name: gru, hidden: 16}
    - {name: gru, hidden: 64}
    - {name: lstm, hidden: 16}
    - {name: lstm, hidden: 64}
    - {name: mingru, hidden: 16}
    - {name: mingru, hidden: 64}
    - {name: lru, hidden: 16}
    - {name: lru, hidden: 64}
    - {name: slstm, hidden: 16}
    - {name: slstm, hidden: 64}
    # A matrix.
    - {name: mamba, hidden: 8, conv: 0}
    - {name: mamba, hidden: 32, conv: 0}
    - {name: mamba2, hidden: 8, heads: 1, conv: 0, state_size: 16}
    - {name: mamba2, hidden: 32, heads: 1, conv: 0, state_size: 16}
    - {name: gla, hidden: 8, heads: 1}
    - {name: gla, hidden: 32, heads: 1}
    - {name: deltanet, hidden: 8, heads: 1, conv: 0}
    - {name: deltanet, hidden: 32, heads: 1, conv: 0}
    - {name: mlstm, hidden: 8, heads: 1}
    - {name: mlstm, hidden: 32, heads: 1}
    - {name: rwkv7, hidden: 8, heads: 1, orthogonal: false}
    - {name: rwkv7, hidden: 32, heads: 1, orthogonal: false}
    # Slots.
    - {name: ntm, slots: 4}
    - {name: ntm, slots: 16}
    - {name: memory, slots: 4}
    - {name: memory, slots: 16}
    - {name: dnc, slots: 4}
    - {name: dnc, slots: 16}
    - {name: stack, slots: 4}
    - {name: stack, slots: 16}
    - {name: tape, slots: 4}
    - {name: tape, slots: 16}
    # A state that grows with the input.
    - {name: attention, hidden: 8, key: 8}
    - {name: attention, hidden: 32, key: 32}
    - {name: self_attention, hidden: 8, heads: 1}
    - {name: self_attention, hidden: 32, heads: 1}
    - {name: growing, key: 8}
    - {name: growing, key: 32}
