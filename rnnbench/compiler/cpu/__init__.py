"""The CPU back end.

Each scalar of the traced step becomes a SIMD vector whose lanes hold different examples. No operation then needs a
shuffle or a horizontal sum, and a product with a weight is a broadcast and an FMA.
"""
