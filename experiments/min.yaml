description: >-
  A recursive net learns the minimum of at most 16 numbers, and then finds that of 1,024. It learns one merge of two
  nodes, and a balanced tree applies it only ten times in a row.
model: recursive
task: min
train:
  lengths: 2..16
eval:
  lengths: [16, 64, 256, 1024]
