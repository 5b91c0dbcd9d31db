description: >-
  Soft addressing reads a weighted average of all slots, and hard addressing samples one. A sample has no gradient, so
  it learns either through a continuous relaxation or by REINFORCE. An LSTM, which has no slots, shows what the memory
  adds.
model: {name: memory, slots: 24}
task: recall
train:
  lengths: 6
  steps: 4000
eval:
  lengths: [4, 6, 8, 12, 16]
  samples: 1024
seeds: 3
variants:
  soft: {model.addressing: soft}
  hard, straight-through: {model.addressing: hard}
  hard, REINFORCE: {model.addressing: hard, model.estimator: reinforce}
  lstm: {model: lstm}
