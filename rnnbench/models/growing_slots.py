"""The slots of a growing memory, and the index that finds those near a query.

The index is Charikar's (2002) locality-sensitive hashing. In each of several tables, a key's signature is its side
of some hyperplanes, so near keys are likely to share one, and so a bucket, in at least one table. A table has as many
buckets as the slot capacity, so a bucket holds about one key however many there are.

This module needs no gradients, so it uses NumPy, which has less overhead than PyTorch on small arrays.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rnnbench.data.streams import stream

TABLES = 16
MAX_SCAN_CAPACITY = 256
"""A memory with at most this capacity has no index, because a linear scan is as fast."""
BUCKET_LIMIT = 64
"""A search falls back to a linear scan at a bucket with max(BUCKET_LIMIT, used / BUCKET_LIMIT) keys."""
MIN_BITS, EXTRA_BITS = 24, 4
"""A signature has more bits than a bucket's number. Learned keys favour some directions, and so some signatures."""
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""2^64 over the golden ratio: the top bits of a product with it spread signatures evenly (Fibonacci hashing)."""
BLOCK_SIZE = 8192
"""Keys per hashing or scanning block, which bounds the temporary arrays."""


@cache
def sample_hyperplanes(width: int, bits: int) -> np.ndarray:
    """Return (TABLES * bits, width) fixed-seed normals, orthogonal within a table to balance its buckets."""
    noise = torch.randn(TABLES, -(-bits // width), width, width, generator=stream("hyperplanes"), dtype=torch.float32)
    normals: np.ndarray = torch.linalg.qr(noise).Q.flatten(1, 2)[:, :bits].flatten(0, 1).numpy()
    return normals


def compute_dot_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return `first @ second.T`, computed by PyTorch because NumPy would start a thread on every core."""
    return (torch.from_numpy(first) @ torch.from_numpy(second.astype(first.dtype, copy=False)).T).numpy()


class Index:
    """Buckets as circular, doubly linked lists, so that to add or remove a slot takes constant time.

    A node is a bucket's head or a slot's entry in one table. The heads come first, and then TABLES nodes for each
    slot, so `links`, (2, nodes), holds each node's next and previous one.
    """

    def __init__(self, links: np.ndarray) -> None:
        self.links = links
        self.next, self.previous = links
        self.heads = links.shape[1] // 2
        self.bits = (self.heads // TABLES).bit_length() - 1
        self.tables = np.arange(TABLES)

    @classmethod
    def create_empty(cls, capacity: int) -> "Index":
        return cls(np.tile(np.arange(2 * capacity * TABLES, dtype=np.int32), (2, 1)))

    def find_buckets(self, keys: np.ndarray) -> np.ndarray:
        """Return the (keys, TABLES) head nodes of the buckets of the (keys, width) `keys`."""
        bits = max(MIN_BITS, self.bits + EXTRA_BITS)
        sides = compute_dot_products(keys, sample_hyperplanes(keys.shape[1], bits)).reshape(len(keys), TABLES, bits) > 0
        signatures = sides @ 2 ** np.arange(bits, dtype=np.uint64)
        buckets = (signatures * HASH_MULTIPLIER >> np.uint64(64 - self.bits)).astype(np.int64)
        heads: np.ndarray = buckets * TABLES + self.tables
        return heads

    def get_nodes(self, slots: np.ndarray) -> np.ndarray:
        nodes: np.ndarray = self.heads + slots[:, None] * TABLES + self.tables
        return nodes

    def add_slots(self, slots: np.ndarray, keys: np.ndarray) -> None:
        nodes, heads = self.get_nodes(slots).ravel(), self.find_buckets(keys).ravel()
        order = heads.argsort(kind="stable")
        nodes, heads = nodes[order], heads[order]
        # New nodes of one bucket are adjacent. Each such run goes between its head and the old first node.
        before, after = heads.copy(), self.next[heads]
        joined = np.flatnonzero(heads[1:] == heads[:-1])
        before[joined + 1], after[joined] = nodes[joined], nodes[joined + 1]
        self.previous[nodes], self.next[nodes] = before, after
        self.next[before], self.previous[after] = nodes, nodes

    def remove_slot(self, slot: int, last: int) -> None:
        """Unlink `slot` from its buckets, and move the slot `last` to its index."""
        nodes, moved = self.get_nodes(np.array([slot, last]))
        after, before = self.links[:, nodes]
        self.next[before], self.previous[after] = after, before
        if slot != last:
            after, before = self.links[:, nodes] = self.links[:, moved]
            self.next[before] = self.previous[after] = nodes

    def find_candidates(self, queries: np.ndarray, max_depth: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the (query, slot) index pairs that share a bucket, or None if a bucket has `max_depth` keys."""
        nodes = self.find_buckets(queries).ravel()
        query_ids = np.arange(len(queries)).repeat(TABLES)
        pairs = []
        for _ in range(max_depth):
            nodes = self.next[nodes]
            is_slot = nodes >= self.heads
            nodes, query_ids = nodes[is_slot], query_ids[is_slot]
            pairs.append((query_ids, (nodes - self.heads) // TABLES))
            if not len(nodes):
                query_ids, slots = map(np.concatenate, zip(*pairs, strict=True))
                return query_ids, slots
        return None


class Slots:
    """One sequence's keys and values. The first `used` rows are in use, and the rest is reserved capacity."""

    def __init__(self, keys: np.ndarray, values: np.ndarray, indexed: bool) -> None:
        self.keys, self.values, self.indexed = keys, values, indexed
        self.used = 0
        self.index: Index | None = None

    def to_tensors(self) -> list[Tensor]:
        """Return tensors that share the arrays' memory, because a copy per window would be linear in the slots."""
        links = self.index.links if self.index else np.zeros((2, 0), dtype=np.int32)
        return [*map(torch.from_numpy, (self.keys, self.values, links)), torch.tensor(self.used)]

    def load(self, tensors: Iterator[Tensor]) -> None:
        self.keys, self.values, links, used = (next(tensors).cpu().numpy() for _ in range(4))
        self.index, self.used = Index(links) if links.size else None, int(used)

    def count_bytes(self, used: int) -> int:
        """Return the size in bytes with `used` slots: keys, values, links and bucket heads, without unused capacity."""
        size: int = used * (self.keys.shape[1] + self.values.shape[1]) * self.keys.itemsize
        if self.index:
            size += 2 * (self.index.heads + used * TABLES) * self.index.links.itemsize
        return size

    def find_near(self, queries: np.ndarray, min_similarity: float) -> np.ndarray:
        """Return the sorted slots whose key has a dot product of at least `min_similarity` with any of `queries`."""
        if self.index and (pairs := self.index.find_candidates(queries, max(BUCKET_LIMIT, self.used // BUCKET_LIMIT))):
            query_ids, slots = pairs
            similarity = np.einsum("nk,nk->n", queries.take(query_ids, axis=0), self.keys.take(slots, axis=0))
            return np.unique(slots[similarity >= min_similarity])
        best = np.empty(self.used)
        for start in range(0, self.used, BLOCK_SIZE):
            block = slice(start, min(start + BLOCK_SIZE, self.used))
            best[block] = compute_dot_products(queries, self.keys[block]).max(0)
        return np.flatnonzero(best >= min_similarity)

    def free(self, slots: np.ndarray) -> None:
        """Remove `slots` by swapping each with the last used slot, in descending order."""
        for slot in sorted(slots.tolist(), reverse=True):
            self.used -= 1
            self.keys[slot], self.values[slot] = self.keys[self.used], self.values[self.used]
            if self.index:
                self.index.remove_slot(slot, self.used)

    def allocate(self, keys: np.ndarray, values: np.ndarray) -> None:
        needed = self.used + len(keys)
        if needed > len(self.keys) or len(self.keys) > max(4 * needed, MAX_SCAN_CAPACITY):
            self._resize(1 << needed.bit_length())
        self.keys[self.used : needed], self.values[self.used : needed] = keys, values
        self._add_to_index(self.used, needed)
        self.used = needed

    def _resize(self, capacity: int) -> None:
        padding = ((0, capacity - self.used), (0, 0))
        self.keys, self.values = np.pad(self.keys[: self.used], padding), np.pad(self.values[: self.used], padding)
        self.index = Index.create_empty(capacity) if self.indexed and capacity > MAX_SCAN_CAPACITY else None
        self._add_to_index(0, self.used)

    def _add_to_index(self, start: int, end: int) -> None:
        if self.index:
            for first in range(start, end, BLOCK_SIZE):
                slots = np.arange(first, min(first + BLOCK_SIZE, end))
                self.index.add_slots(slots, self.keys[slots])
