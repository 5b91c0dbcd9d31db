description: >-
  A recursive net learns latent trees on ListOps, from the task's loss alone. Its accuracy plateaus near 70% for some
  minutes, until it learns to follow the brackets.
model: {name: recursive, composite: gated, hidden: 64, tree: learned}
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
seeds: 3
