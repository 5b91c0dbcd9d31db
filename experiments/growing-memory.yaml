description: >-
  Trained on 32 steps of sets, gets and deletes, how long a stream can each model answer, with how many bytes, and at
  what time for each step? Each is tested as far as one stream takes under a minute on one core. `memory` and
  self-attention keep a slot for every step and match them all, so their time is quadratic.
task: key_value
train:
  lengths: 32
  steps: 1500
  lr: 1e-2
  schedule: cosine
  early_stop: false
  validate: {every: 1500}
eval:
  lengths: [32, 256, 2048, 16384, 131072, 1000000]
  samples: 4
seeds: 1
variants:
  growing: {model: growing}
  lstm: {model: lstm}
  deltanet: {model: {name: blocks, mixer: {name: deltanet, heads: 4, conv: 0}, layers: 1}}
  self_attention:
    model: {name: blocks, mixer: self_attention, layers: 1}
    eval: {lengths: [32, 256, 2048, 16384]}
  memory:
    model: memory
    eval: {lengths: [32, 256, 2048, 16384]}
