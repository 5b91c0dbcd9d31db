description: >-
  A recursive net learns latent trees on ListOps by beam search, from the task's loss alone. Add `task.test_file=…` to
  score the official test set, on which the best published results are above 99%.
model: {name: recursive, tree: beam, composite: gated, hidden: 80, parser: 64}
# Short lists teach the operators, and nested ones the parse. With mostly short ones, or with those first, the search
# converges to trees that ignore the brackets or that are harder to evaluate.
task: {name: listops, exact_length: always}
train:
  lengths: [4, 5, 6, 7, 9, 11, 13, 16, 19, 22, 26, 30]
  steps: 8000
  batch: 128
  optimizer: muon
  lr: 6e-3
  weight_decay: 0.01
  warmup: 100
  schedule: linear
  early_stop: false
  validate: {lengths: [100], every: 1000, samples: 512}
eval:
  lengths: [30, 100, 1000]
  samples: 512
seeds: 3
