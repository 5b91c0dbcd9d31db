description: >-
  More memory, the same weights, a better result. A content-addressed memory is trained once, on 6 pairs with 24 slots,
  and is then tested with fewer and with more. Its slots start either with a random code each or, as in Solberg's note,
  with random content.
model: {name: memory, slots: 24}
task: recall
train:
  lengths: 6
eval:
  lengths: [4, 6, 8, 12, 16]
  samples: 1024
  slots: [8, 12, 16, 24, 48, 128]
seeds: 3
variants:
  slot codes: {model.slot_codes: true}
  random content: {model.slot_codes: false}
