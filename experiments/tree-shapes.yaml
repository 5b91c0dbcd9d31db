description: >-
  Does the shape of the tree matter? On ListOps a recursive net is given a balanced tree, a left-branching one, or the
  expression's own, or must learn a latent one. An LSTM reads from left to right.
task: listops
train:
  lengths: 20
  steps: 8000
  lr: 4e-3
  warmup: 100
  validate: {lengths: 24, every: 250}
eval:
  lengths: [12, 24, 48]
  samples: 2048
variants:
  balanced: {model: {name: recursive, composite: gated, hidden: 64, tree: balanced}}
  left: {model: {name: recursive, composite: gated, hidden: 64, tree: left}}
  given: {model: {name: recursive, composite: gated, hidden: 64, tree: given}}
  learned: {model: {name: recursive, composite: gated, hidden: 64, tree: learned}}
  lstm: {model: {name: lstm, hidden: 128}}
