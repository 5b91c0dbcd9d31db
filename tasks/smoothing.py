"""An n-gram language model with interpolated Kneser-Ney smoothing, as the classical baseline."""

import numpy as np

DISCOUNT = 0.75


def compute_perplexity(train: np.ndarray, test: np.ndarray, vocabulary: int, order: int) -> float:
    """Return the perplexity on `test[1:]` of an n-gram model of `order` fitted to `train`."""
    tokens = np.concatenate([train, test]).astype(np.int64)
    # Every k-gram is indexed by its end position, and truncated at the start of a text.
    contexts = [np.zeros(len(tokens), dtype=np.int64)]  # each position's context of k - 1 tokens
    grams = []
    for _ in range(order):
        grams.append(np.unique(contexts[-1] * vocabulary + tokens, return_inverse=True)[1])
        contexts.append(np.roll(grams[-1], 1) + 1)
        contexts[-1][[0, len(train)]] = 0

    probability, tested = np.full(len(test), 1 / vocabulary), slice(len(train), None)
    for k in range(order):
        # The longest grams count every time that they occur, shorter ones once for each token that they follow.
        positions = np.arange(len(train))
        if k < order - 1:
            positions = np.unique(grams[k + 1][: len(train)], return_index=True)[1]
        counts = np.bincount(grams[k][positions], minlength=grams[k].max() + 1)
        distinct = positions[np.unique(grams[k][positions], return_index=True)[1]]
        totals, type_counts = (
            np.bincount(contexts[k][indices], minlength=contexts[k].max() + 1)[contexts[k][tested]]
            for indices in (positions, distinct)
        )
        discounted = np.maximum(counts[grams[k][tested]] - DISCOUNT, 0)
        interpolated = (discounted + DISCOUNT * type_counts * probability) / np.maximum(totals, 1)
        probability = np.where(totals > 0, interpolated, probability)
    return float(np.exp(-np.log(probability[1:]).mean()))
