"""One trial: train a network, validate it and score it."""
