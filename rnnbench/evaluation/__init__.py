"""Score a network on batches of examples, in bounded memory."""
