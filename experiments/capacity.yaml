description: >-
  How long a sequence can a given amount of memory reverse? All are trained on lengths up to 12. The LSTM is retrained
  for each state size. The NTM is trained once, and is then only given more slots.
task: {name: reverse, vocab: 8}
train:
  lengths: 1..12
  steps: 4000
  lr: 1e-2
  schedule: cosine
  validate: {lengths: [12, 19]}
eval:
  lengths: [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 32, 64, 128]
  samples: 128
  slots: [8, 16, 32, 64, 128, 256]
seeds: 3
sweep:
  model.hidden: [4, 8, 16, 32, 64]
variants:
  lstm:
    model: lstm
  ntm:
    model: {name: ntm, slots: 40}
    model.hidden: 32
