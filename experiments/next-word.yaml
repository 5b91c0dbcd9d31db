description: >-
  Elman's network learns to predict the next word of his grammar. The grammar's entropy gives a lower bound on any
  model's perplexity, which tends to 7.02 on a long sequence.
model: rnn
task: next_word
eval:
  lengths: [32, 128, 512]
  samples: 1024
