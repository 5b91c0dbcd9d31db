# With the trees of the Stanford Sentiment Treebank (Socher et al. 2013) in the working directory:
#   rnnbench run examples/sst.yaml task.path=train.txt task.validate_file=dev.txt task.test_file=test.txt
description: >-
  A Tree-LSTM learns five classes of sentiment from the label at every node, starting from random word vectors. It is
  validated and scored on whole sentences.
model: {name: recursive, tree: given, composite: tree_lstm, hidden: 64, embedding: 64, dropout: 0.5}
task: {name: trees, train_on: nodes}
train:
  steps: 2000
  batch: 64
  optimizer: adamw
  lr: 2e-3
  weight_decay: 0.3
  # Most words are rare. A high rate lets a few updates move one, and weight decay removes its random initialisation.
  parameter_groups: [{match: embedding.*, lr: 5e-2, weight_decay: 0.1}]
  schedule: cosine
  validate: {every: 200}
seeds: 3
