description: >-
  DeltaNet with and without negative eigenvalues (Grazzi et al. 2025), and with two reflections on permutations (Siems
  et al. 2025), sized for a laptop. The published figures are the best of three seeds after 100,000 updates of 1,024,
  tested on all of 40 to 256, and are converted from scaled to plain accuracy. Ours have smaller networks, a few thousand
  updates of 32 to 128 with a curriculum, and fewer test lengths. Parity and S3 have `clip_beta`, and weight decay on
  the read-out alone. Nothing longer than 40 is trained or validated on.
model: {name: blocks, layers: 1, hidden: 32, conv: 0, mlp: 0, mixer: {name: deltanet, heads: 8, conv: 0}}
train: {warmup: 100, schedule: cosine, early_stop: false, validate.every: 250}
eval: {samples: 512}
seeds: 3
sweep:
  model.mixer.negative_eigenvalues: [false, true]
variants:
  parity:
    task: parity
    model.mixer.clip_beta: true
    train:
      lengths: 3..40
      steps: 2000
      lr: 3e-2
      curriculum: 400
      optimizer: adamw
      # Unbounded logits take the loss to 0 while β is still short of 2, and a reflection then decays over a long input.
      parameter_groups: [{match: readout.*, weight_decay: 10}, {match: model.norm.*, lr: 0}]
    eval.lengths: [40, 128, 256]
    seeds: 10..19
  modular_arithmetic:
    task: modular_arithmetic
    model: {layers: 2, conv: 4, mlp: 2, mixer.heads: 4}
    train: {lengths: [3, 5, 7, 9, 11, 15, 21, 29, 39], steps: 3000, batch: 64, lr: 1e-2, curriculum: 2700}
    eval.lengths: [5, 9, 39, 127, 255]
    seeds: 2
  S3:
    task: {name: word_problem, group: S3}
    model: {mixer.reflections: 2, mixer.clip_beta: true}
    train:
      lengths: 2..32
      steps: 1500
      batch: 32
      lr: 2e-2
      curriculum: 500
      optimizer: adamw
      parameter_groups: [{match: readout.*, weight_decay: 10}, {match: model.norm.*, lr: 0}]
    eval.lengths: [32, 128, 256]
  A5:
    task: {name: word_problem, group: A5}
    model: {hidden: 64, mixer.reflections: 2}
    train: {lengths: [3, 4, 5, 6, 8, 12, 16, 24, 32], steps: 5500, batch: 128, lr: 1e-2, curriculum: 3200}
    eval.lengths: [32, 64, 128]
    seeds: [10, 11]
published:
  parity: {deltanet negative_eigenvalues=false: 0.509, deltanet negative_eigenvalues=true: 1.0}
  modular_arithmetic: {deltanet negative_eigenvalues=false: 0.451, deltanet negative_eigenvalues=true: 0.977}
