description: >-
  An NTM with content and location addressing, and with each alone. Copying needs order, which location addressing
  provides. Recall needs a look-up by key, which content addressing provides.
model: ntm
train:
  lr: 1e-2
seeds: 3
sweep:
  model.addressing: [content, location, both]
variants:
  copy:
    task: copy
    train: {lengths: 1..8, steps: 1500, batch: 16, validate: {lengths: [8, 32], every: 50, samples: 32}}
    eval.lengths: [2, 4, 8, 16, 32, 64]
  recall:
    task: recall
    train: {lengths: 2..6, steps: 3000}
    eval.lengths: [2, 4, 6, 8, 12, 16]
