description: >-
  An NTM learns to reverse sequences of at most 8 symbols, and then reverses 256. Its heads shift forwards together, and
  the read head then shifts backwards.
model: ntm
task: reverse
train:
  lengths: 1..8
  steps: 2000
  batch: 16
  validate: {lengths: [8, 64], every: 50, samples: 64, hold: 4}
eval:
  lengths: [8, 32, 64, 128, 256]
