# An ordinary spec. Any change to what it computes needs the next `VERSION` in spec.py, and then `make scorecard`.
description: The scorecard's suite. Each mixer learns ever longer sequences until its budget of tokens ends.
model: {name: blocks, layers: 1, hidden: 32, conv: 4, mlp: 2}
train:
  optimizer: adamw
  lr: 0.01
  weight_decay: 0.01
  batch: 32
  warmup: 50
  schedule: trapezoid
  curriculum: adaptive
  validate: {every: 1_000_000_000, samples: 32}  # the last weights are tested
eval: {samples: 256}
seeds: 3
variants:
  recall:
    task: {name: mqar, keys: 64, values: 16, spacing: 1}
    train: {lengths: 2..64, tokens: 1_200_000, steps: 4000}
    eval: {lengths: 64, up_to: 64, solved: 0.906}
  overwrite:
    task: {name: overwrite, keys: 8, values: 16}
    train: {lengths: 2..32, tokens: 600_000, steps: 2000}
    eval: {lengths: 32, up_to: 256, solved: 0.906}
  copy:
    task: {name: copy_tokens, vocab: 26}
    train: {lengths: 2..48, tokens: 800_000, steps: 2000}
    eval: {lengths: 48, up_to: 128, solved: 0.904}
  reverse:
    task: {name: reverse, vocab: 16}
    train: {lengths: 2..32, tokens: 600_000, steps: 1500}
    eval: {lengths: 32, up_to: 128, solved: 0.906}
  parity:
    task: {name: word_problem, group: Z2}
    train: {lengths: 2..32, tokens: 400_000, steps: 1200}
    eval: {lengths: 32, up_to: 512, solved: 0.95}
  s3:
    task: {name: word_problem, group: S3}
    train: {lengths: 2..32, tokens: 1_000_000, steps: 4000}
    eval: {lengths: 32, up_to: 512, solved: 0.917}
  delay:
    task: {name: induction, vocab: 16}
    train: {lengths: 3..64, tokens: 400_000, steps: 1000}
    eval: {lengths: 64, up_to: 512, solved: 0.906}
  selection:
    task: {name: selective_copy, symbols: 4, vocab: 8}
    train: {lengths: 4..64, tokens: 400_000, steps: 1000}
    eval: {lengths: 64, up_to: 512, solved: 0.913}
