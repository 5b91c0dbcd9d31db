description: >-
  An NTM learns to copy from at most 20 vectors, is validated on 200, and then copies 2,000. A seed is solved only if
  none of the 256,000 bits of 16 sequences is wrong.
model: ntm
task: copy
train:
  # No curriculum: on short sequences the read head learns to idle with diffuse weights, which fails on thousands of slots.
  lengths: 1..20
  steps: 3000
  batch: 16
  early_stop: false
  schedule: cosine
  validate: {lengths: [200], every: 250, samples: 64}
eval:
  lengths: [20, 200, 2000]
  samples: 16
  solved: 1
seeds: 10
