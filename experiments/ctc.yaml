description: >-
  A bidirectional LSTM learns to transcribe noisy frames from the labels alone, with no alignment, by connectionist
  temporal classification.
model: {name: bidirectional, hidden: 32}
task: unsegmented
eval:
  lengths: [40, 160]
seeds: 3
