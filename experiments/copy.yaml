description: >-
  An NTM learns to copy from sequences of at most 8 vectors, and then copies 256. Its memory has a slot for each step,
  and no weight depends on how many there are.
model: ntm
task: copy
train:
  lengths: 1..8
  steps: 1500
  batch: 16
  # Validation is perfect after a few hundred updates. The rest, at a falling learning rate, fix the rare inputs that shift a
  # head to the wrong slot, which only long sequences are likely to contain.
  early_stop: false
  schedule: cosine
  validate: {lengths: [8, 64], every: 100, samples: 64}
eval:
  lengths: [8, 32, 64, 128, 256]
