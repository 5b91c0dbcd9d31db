"""The scorecard: the longest length that a mixer solves on each task of a fixed suite, beside the built-in mixers'."""
