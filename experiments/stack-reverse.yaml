description: >-
  A Stack-RNN learns to reverse sequences of at most 20 symbols, and then reverses 100 and more. It pushes while it
  reads, and pops while it answers.
model: {name: stack, hidden: 32}
task: reverse
train:
  lengths: 1..20
  steps: 2000
  lr: 1e-2
  validate: {lengths: [20, 64], every: 50, samples: 32, hold: 10}
eval:
  lengths: [20, 40, 100, 200]
