description: >-
  An LSTM language model, beside a smoothed n-gram. Add `task.path=…` for your own text, and `task.unit=word` to model
  words. By default the text is drawn from Elman's grammar.
model: {name: lstm, hidden: 256, dropout: 0.1}
task: {name: text, unit: char}
train:
  lengths: 64
  steps: 5000
  batch: 32
  optimizer: adamw
  lr: 8e-3
  weight_decay: 0.1
  warmup: 50
