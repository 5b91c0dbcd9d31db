# yaml-language-server: $schema=rnnbench.schema.json
# Run this with `rnnbench run FILE`. Only `model` and `task` are required.
# `rnnbench list` lists the models and tasks; `rnnbench list ntm` or `rnnbench list train` lists options.

model: {name: ntm, hidden: 64}   # or just `ntm`, or a class of your own: my_cell.py:MinGRU
task: {name: copy, bits: 8}

train:
  lengths: 1..8                  # a number, a range or a list; each batch samples one
  steps: 1500                    # the maximum: training stops once validation is perfect
  batch: 16
  lr: 1e-2
  validate: {lengths: [8, 32], every: 50}

eval:
  lengths: [8, 32, 128]          # test examples never select a checkpoint
  samples: 256

seeds: 1                         # a count, or a list such as [7, 8]

# A grid over any keys:
# sweep:
#   train.lengths: [1..8, 1..16]

# Named sets of overrides, as one more axis:
# variants:
#   baseline: {model: lstm, train.lr: 5e-3}
#   small-ntm: {model.hidden: 32}
