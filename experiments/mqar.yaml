description: >-
  How many pairs can each model recall, and with how many bytes of state? The LSTM and the memory have a state of fixed
  size. Attention and the transformer store a vector for every step. All embed their input and train with Muon, which
  the memory needs to spread the keys over its slots. Each has its learning rate tuned by the same rule.
task: {name: mqar, keys: 32, values: 8, spacing: 1}
train:
  lengths: 2..8
  steps: 3000
  optimizer: muon
  lr: tune
  weight_decay: 0.1
  schedule: cosine
  warmup: 300
eval:
  lengths: [2, 4, 8, 16, 32]
  slots: [16, 32, 256]
seeds: [3, 4, 5]
variants:
  lstm: {model: {name: lstm, embedding: 32, hidden: 128}}
  attention: {model: {name: attention, embedding: 32, controller: rnn}}
  memory:
    model: {name: memory, embedding: 32, controller: {name: rnn, init_scale: 0.5}, slots: 64, key: 32, read_heads: 2}
  transformer: {model: {name: transformer, embedding: 32, hidden: 32, heads: 1}}
