description: >-
  The table of Delétang et al. (2023), sized for a laptop. It differs from the paper in these ways: 32 to 128 units, not
  256; 2,000 to 4,000 updates of 32 or 64 (for modular arithmetic 15,000 of 128), not a million of 128; training on
  lengths up to 19, not 40, with a curriculum on the four regular tasks; one learning rate and two to six seeds, not
  three and ten; a checkpoint chosen by validation at length 40; a causal transformer of 2 layers, not an encoder of 5;
  and the mean over lengths 50, 100, 200, 350 and 500, not over all of 41 to 500. Each row has one kind of tape, not the
  best of six. On the regular tasks and stack manipulation it is one tape of width 8, and for modular arithmetic it has
  no jumps, since they wrap around the circular tape. Elsewhere it is four of width 4, whose moves are penalised for
  blur in training and sharpened in tests, which the paper does not do. On the last seven tasks the tape alone has n
  computation steps. The smaller differences in the models that `chomsky-paper` lists hold here too.
train:
  lengths: 1..19
  steps: 3000
  batch: 32
  lr: 5e-3
  compile: true
  validate: {lengths: [40], every: 100, samples: 64, hold: 15}
eval:
  lengths: [50, 100, 200, 350, 500]
  samples: 64
  solved: 0.9
seeds: 3
sweep:
  model:
    - {name: rnn, hidden: 128}
    - stack
    - {name: tape, tapes: 4, width: 4, computation_steps: n, blur_penalty: 0.003, test_sharpening: 2}
    - {name: transformer, hidden: 32}
    - {name: lstm, hidden: 128}
variants:
  even_pairs:
    task: even_pairs
    model: &one_tape {tapes: 1, width: 8, computation_steps: 0, blur_penalty: 0, test_sharpening: 1}
    train: {curriculum: 1000, validate.hold: 5}
    seeds: 2
  parity: {task: parity, model: *one_tape, train: {curriculum: 1000, validate.hold: 5}}
  cycle_navigation:
    task: cycle_navigation
    model: *one_tape
    model.activation: relu
    model.init_scale: 0.5
    model.controller: &relu {name: rnn, hidden: 128, activation: relu, init_scale: 0.5}
    train: {batch: 64, lr: 4e-3, curriculum: 2000, schedule: cosine}
    seeds: 2
  modular_arithmetic:
    task: modular_arithmetic
    model: *one_tape
    model.activation: relu
    model.init_scale: 0.5
    model.controller: *relu
    model.jumps: false
    train:
      lengths: [1, 3, 5, 7, 9, 11, 13, 15, 17]
      steps: 15000
      batch: 128
      lr: 4e-3
      curriculum: 6000
      schedule: cosine
      validate: {every: 500, samples: 512}
    seeds: [2, 3]
  stack_manipulation: {task: stack_manipulation, model: *one_tape}
  reverse: {task: reverse, model.computation_steps: 0}
  bracket_arithmetic: {task: bracket_arithmetic, model.computation_steps: 0, train: &brief {steps: 2000, lr: 3e-3}, seeds: 2}
  solve_equation: {task: solve_equation, model.computation_steps: 0, train: *brief, train.lengths: 3..19, seeds: 2}
  duplicate: {task: duplicate, train: *brief}
  missing_duplicate: {task: missing_duplicate, train: *brief, train.lengths: 2..19, seeds: 2}
  odds_first: {task: odds_first, train: {steps: 4000, lr: 3e-3}, seeds: 6}
  binary_addition: {task: binary_addition, train: *brief, train.lengths: 3..19, seeds: 2}
  binary_multiplication: {task: binary_multiplication, train: *brief, train.lengths: 3..19, seeds: 2}
  square_root: {task: square_root, train: *brief, seeds: 2}
  bucket_sort: {task: bucket_sort, train: *brief, seeds: 2}
published:
  modular_arithmetic: {rnn: 1.0, stack: 1.0, tape: 1.0, transformer: 0.242, lstm: 1.0}
  parity: {rnn: 1.0, stack: 1.0, tape: 1.0, transformer: 0.52, lstm: 1.0}
  cycle_navigation: {rnn: 1.0, stack: 1.0, tape: 1.0, transformer: 0.619, lstm: 1.0}
  stack_manipulation: {rnn: 0.56, stack: 1.0, tape: 1.0, transformer: 0.575, lstm: 0.591}
  reverse: {rnn: 0.62, stack: 1.0, tape: 1.0, transformer: 0.623, lstm: 0.609}
  duplicate: {rnn: 0.503, stack: 0.528, tape: 1.0, transformer: 0.528, lstm: 0.576}
  odds_first: {rnn: 0.51, stack: 0.519, tape: 1.0, transformer: 0.528, lstm: 0.556}
