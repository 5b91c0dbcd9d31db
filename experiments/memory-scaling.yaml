description: >-
  Three kinds of memory learn to copy sequences of up to 6 bit vectors, and are then tested on far longer ones. The LSTM
  has a state of fixed size. Attention keeps every past state, but must find each by its content. The NTM has an
  external memory with a slot for each step, and heads that can shift along it. All three have the same training
  settings.
task: copy
train:
  lengths: 1..6
  steps: 3000
  lr: 5e-3
  schedule: cosine
  early_stop: false
  validate: {lengths: [6, 64], every: 250, samples: 64}
eval:
  lengths: [2, 4, 6, 8, 16, 32, 64, 128, 256]
  samples: 64
seeds: 3
variants:
  lstm: {model: {name: lstm, hidden: 128}}
  attention: {model: {name: attention, controller: rnn, hidden: 128}}
  ntm: {model: ntm}
