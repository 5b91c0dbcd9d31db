description: >-
  Four encoders and four decoders, trained together on eleven of the twelve directions between four toy languages. They
  must agree on one vector for a meaning, and so can also translate in the direction that was held out.
model: {name: encoder_decoder, encoder: gru, decoder: gru, hidden: 64}
task: translation
train:
  steps: 2500
  lr: 1e-2
eval:
  lengths: [2, 3, 4, 5]
  samples: 512
