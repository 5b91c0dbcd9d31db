description: >-
  An LSTM and a recursive net learn the minimum of at most 16 numbers, and are tested on up to 1,024. The LSTM takes a
  step for each number, and its errors accumulate. The tree is only ten merges deep.
task: min
train:
  lengths: 2..16
eval:
  lengths: [4, 8, 16, 32, 64, 128, 256, 512, 1024]
seeds: 3
sweep:
  model: [{name: lstm, hidden: 16}, recursive]
