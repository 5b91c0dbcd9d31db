"""From a step function to a graph of primitive operations on one example. It emits no code."""
