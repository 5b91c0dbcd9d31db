"""Overlap detection between a test text and the training or validation text."""

from collections.abc import Iterator, Sequence

import numpy as np

CHUNK_TOKENS = 2**20
HASH_BASE = 0x9E3779B97F4A7C15
"""Odd, so that it has an inverse modulo 2⁶⁴."""


def find_repeated_tokens(test: np.ndarray, source: np.ndarray, window: int, separators: Sequence[int]) -> np.ndarray:
    """Return a mask of the tokens of `test` that lie in a passage which `source` has too.

    A passage is any `window` consecutive tokens, or a whole line of at least half as many. `separators` are the
    end-of-line token and then any other white space. Passages skip them, and so does the mask, so that a text whose
    lines are wrapped differently still matches.
    """
    if not (token_count := int(np.isin(test, separators, invert=True).sum())):
        return np.zeros(0, dtype=bool)
    window = min(window, token_count)
    boundaries = np.zeros(token_count + 1, dtype=np.int32)
    for starts, stops, hashes in _iter_passages(test, window, separators):
        unique_hashes, inverse = np.unique(hashes, return_inverse=True)
        matched = np.zeros(len(unique_hashes), dtype=bool)
        for _, _, source_hashes in _iter_passages(source, window, separators):
            source_hashes.sort()  # sorted queries keep the search in the cache
            indices = np.searchsorted(unique_hashes, source_hashes).clip(max=len(unique_hashes) - 1)
            matched[indices[unique_hashes[indices] == source_hashes]] = True
        np.add.at(boundaries, starts[matched[inverse]], 1)
        np.add.at(boundaries, stops[matched[inverse]], -1)
    return np.asarray(boundaries.cumsum(dtype=np.int32)[:-1] > 0)


def _iter_passages(tokens: np.ndarray, window: int, separators: Sequence[int]) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the start, stop and polynomial hash of every passage, for one chunk of `tokens` at a time.

    Indices count only the tokens that are not `separators`.
    """
    powers, inverse_powers = (
        np.full(min(len(tokens), CHUNK_TOKENS + window), base, dtype=np.uint64).cumprod()
        for base in (HASH_BASE, pow(HASH_BASE, -1, 2**64))
    )
    content, line_starts, offset = tokens[:0], np.zeros(1, dtype=np.int64), 0
    for chunk_start in range(0, len(tokens), CHUNK_TOKENS):
        chunk = tokens[chunk_start : chunk_start + CHUNK_TOKENS]
        is_content = np.isin(chunk, separators, invert=True)
        line_starts = np.concatenate([line_starts, len(content) + is_content.cumsum()[chunk == separators[0]]])
        content = np.concatenate([content, chunk[is_content]])
        line_lengths = np.diff(line_starts)
        is_passage = (2 * line_lengths >= window) & (line_lengths < window)
        window_starts = np.arange(len(content) - window + 1)
        starts = np.concatenate([window_starts, line_starts[:-1][is_passage]])
        stops = np.concatenate([window_starts + window, line_starts[1:][is_passage]])
        sums = np.zeros(len(content) + 1, dtype=np.uint64)
        np.cumsum((content.astype(np.uint64) + 1) * powers[: len(content)], out=sums[1:])
        if len(starts):
            yield offset + starts, offset + stops, (sums[stops] - sums[starts]) * inverse_powers[starts]
        dropped_count = max(0, len(content) - window)  # the rest begins passages that end in the next chunk
        content, line_starts, offset = content[dropped_count:], line_starts[-1:] - dropped_count, offset + dropped_count
