description: >-
  Vanishing and exploding gradients. A plain RNN must carry two symbols across 40 steps, and each step back multiplies
  the gradient by its recurrent weights, whose scale is swept. Clipping bounds an exploding gradient but cannot restore
  a vanishing one. `rnnbench show` on the output directory plots each gradient norm against distance.
task: {name: selective_copy, symbols: 2, vocab: 4}
train:
  lengths: 40
  steps: 1500
  optimizer: adam
  lr: 1e-2
eval:
  lengths: [40, 80]
sweep:
  model.init_scale: [0.3, 1, 2.5]
variants:
  rnn, clipped: {model: {name: rnn, hidden: 32}}
  rnn, unclipped: {model: {name: rnn, hidden: 32}, train.clip: null}
  lstm: {model: {name: lstm, hidden: 32}}
  ntm: {model: {name: ntm, hidden: 32, controller: gru}}
