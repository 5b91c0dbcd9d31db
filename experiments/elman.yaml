description: >-
  The three experiments of Elman's "Finding structure in time" (1990), with his simple recurrent network. In each, the
  source's entropy gives a lower bound on the perplexity.
model: rnn
train:
  lr: 1e-2
eval:
  lengths: [30, 120]
  samples: 1024
seeds: 3
sweep:
  task: [temporal_xor, letters, next_word]
