description: >-
  A reverse dictionary: an LSTM reads a definition and ranks the words, beside a bag of words that ignores their order.
  Add `task.path=…` for your own dictionary or WordNet's directory. The default is a small synthetic one.
task: definitions
sweep:
  model:
    - {name: lstm, hidden: 128, embedding: 128, dropout: 0.3}
    - {name: bag, hidden: 128, embedding: 128, dropout: 0.3}
