"""A stream of key-value store operations, which requires a memory that both grows and frees entries."""

from hashlib import blake2b
from string import hexdigits
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from rnnbench import options
from rnnbench.data.spaces import Bits, Symbols
from rnnbench.data.task import Batch, Task

OPERATIONS = ("set", "get", "delete", "noise")
SET, GET, DELETE, NOISE = range(4)
KEY_BITS = 64
LIVE_KEY_PROBABILITIES = (0.3, 0.8, 0.8, 0.5)
"""For each operation, the probability that it uses a live key."""
DELETED_KEY_PROBABILITY = 0.1
"""The probability that an operation uses a deleted key. The remaining keys are new."""
PACKED_STEPS = 2**16
"""The approximate number of steps per generated chunk, which bounds the temporary arrays."""


class Operations(Bits):
    """One-hot operation, one-hot value (for a set), then the key's bits. Only the key is encoded as -1 and 1."""

    def __init__(self, values: int) -> None:
        super().__init__(len(OPERATIONS) + values + KEY_BITS)
        self.values = values

    def pack(self, operations: np.ndarray, values: np.ndarray, keys: np.ndarray) -> Tensor:
        """Return the (..., size) bit vectors of `operations`, `values` and 64-bit `keys`, which have one shape."""
        opcodes = operations[..., None] == np.arange(len(OPERATIONS))
        payloads = (values[..., None] == np.arange(self.values)) & opcodes[..., [SET]]
        bits = np.unpackbits(keys.astype(">u8")[..., None].view(np.uint8), axis=-1)
        return torch.from_numpy(np.concatenate([opcodes, payloads, bits], axis=-1))

    def unpack(self, steps: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        opcodes, payloads, bits = np.split(steps.cpu().numpy(), [len(OPERATIONS), -KEY_BITS], axis=-1)
        keys = np.packbits(bits, axis=-1).view(">u8")[:, 0]
        return opcodes.argmax(-1), payloads.argmax(-1), keys.astype(np.uint64)

    def encode(self, values: Tensor) -> Tensor:
        encoded = values.to(torch.float32, copy=True)
        encoded[..., -KEY_BITS:].mul_(2).sub_(1)
        return encoded

    def spell(self, values: Tensor) -> list[Any]:
        return [
            f"set:{key:016x}:{value}" if operation == SET else f"{OPERATIONS[operation]}:{key:016x}"
            for operation, value, key in zip(*self.unpack(values), strict=True)
        ]

    def read_step(self, word: str) -> Any:
        """Parse `word`. A key is 16 hexadecimal digits, or any other string, which is hashed."""
        match word.split(":"):
            case ["set", key, value] if key and value in map(str, range(self.values)):
                operation = "set"
            case ["get" | "delete" | "noise" as operation, key] if key:
                value = "0"
            case _:
                raise ValueError(
                    f"'{word}' is not set:KEY:VALUE with a value from 0 to {self.values - 1}, "
                    "get:KEY, delete:KEY or noise:KEY"
                )
        if len(key) != KEY_BITS // 4 or set(key) - set(hexdigits):
            key = blake2b(key.encode(), digest_size=KEY_BITS // 8).hexdigest()
        step = np.array(OPERATIONS.index(operation)), np.array(int(value)), np.array(int(key, 16), dtype=np.uint64)
        return self.pack(*step).tolist()


class KeyValue(Task):
    """Set, get and delete random 64-bit keys, among noise. At each get, output the key's value, or `absent`.

    set:a:3 set:b:9 get:a delete:a noise:b get:a get:b -> 3 absent 9

    Of gets and deletes, 80% name a live key, 10% a deleted one and 10% a new one. Of sets, 30% overwrite. With the
    default fractions, a fifth of the length is live at the end, which the score `live_keys` counts.
    """

    class Options(options.Options):
        values: int = Field(default=16, ge=2, le=1000)
        """The number of distinct values."""
        sets: PositiveFloat = 0.4
        """The fraction of steps that set a key. The four fractions must add up to 1."""
        gets: PositiveFloat = 0.3
        """The fraction of steps that ask for a key's value."""
        deletes: NonNegativeFloat = 0.1
        """The fraction of steps that delete a key."""
        noise: NonNegativeFloat = 0.2
        """The fraction of steps that name a key and do nothing."""
        max_live: PositiveInt | None = None
        """Whenever this many keys are live, the next step deletes one."""

        @property
        def fractions(self) -> list[float]:
            return [self.sets, self.gets, self.deletes, self.noise]

        @model_validator(mode="after")
        def _validate_fractions(self) -> Self:
            if abs(sum(self.fractions) - 1) > 1e-6:
                raise ValueError(f"sets, gets, deletes and noise add up to {sum(self.fractions):g}, not to 1.")
            return self

    inputs: Operations
    answers = "steps"
    recipe = {"lengths": 32}

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.inputs = Operations(options.values)
        self.targets = Symbols([*range(options.values), "absent"])

    def draw(self, count: int, length: int, generator: torch.Generator) -> Batch:
        random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        fractions = np.array(self.options.fractions) / sum(self.options.fractions)
        operations = random.choice(len(OPERATIONS), (count, length), p=fractions).astype(np.uint8)
        inputs = torch.empty(count, length, self.inputs.size, dtype=torch.uint8)
        rows = max(1, PACKED_STEPS // length)
        for start in range(0, count, rows):
            chunk = operations[start : start + rows]
            keys = random.integers(2**KEY_BITS, size=chunk.shape, dtype=np.uint64)
            for row in range(len(chunk)):
                chunk[row], keys[row] = self._reuse_keys(chunk[row].tolist(), keys[row].tolist(), random)
            values = random.integers(self.options.values, size=chunk.shape)
            inputs[start : start + rows] = self.inputs.pack(chunk, values, keys)
        return Batch(inputs, self._replay_operations(inputs)[0], scored=inputs[..., GET].bool())

    def _reuse_keys(
        self, operations: list[int], keys: list[int], random: np.random.Generator
    ) -> tuple[list[int], list[int]]:
        """Replace some of the new `keys` by live or deleted ones, and force the deletes that `max_live` requires."""
        live: list[int] = []
        deleted: list[int] = []
        max_live = self.options.max_live
        for time, (source, fraction) in enumerate(zip(*random.random((2, len(keys))).tolist(), strict=True)):
            if len(live) == max_live:
                operations[time], source = DELETE, 0.0
            operation = operations[time]
            if live and source < LIVE_KEY_PROBABILITIES[operation]:
                keys[time] = _select_key(live, fraction, remove=operation == DELETE)
                if operation == DELETE:
                    deleted.append(keys[time])
                continue
            if deleted and source > 1 - DELETED_KEY_PROBABILITY:
                keys[time] = _select_key(deleted, fraction, remove=operation == SET)
            if operation == SET:
                live.append(keys[time])
        return operations, keys

    def _replay_operations(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (batch, time) targets of `inputs`, and the (batch, time) live-key counts after each step."""
        answers, live = np.zeros((2, *inputs.shape[:2]), dtype=np.int64)
        absent = self.options.values
        for row, example in enumerate(inputs):
            table: dict[int, int] = {}
            steps = zip(*(field.tolist() for field in self.inputs.unpack(example)), strict=True)
            for time, (operation, value, key) in enumerate(steps):
                if operation == SET:
                    table[key] = value
                elif operation == GET:
                    answers[row, time] = table.get(key, absent)
                elif operation == DELETE:
                    table.pop(key, None)
                live[row, time] = len(table)
        return torch.from_numpy(answers), torch.from_numpy(live)

    def answer(self, inputs: Tensor) -> Batch:
        if not inputs[..., GET].any():
            raise ValueError("the input has no `get` operation; add one, as in `set:a:3 get:a`")
        return Batch(inputs, self._replay_operations(inputs)[0], scored=inputs[..., GET].bool())

    def measure(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"live_keys": self._replay_operations(batch.inputs)[1][:, -1]}

    def traces(self, batch: Batch) -> dict[str, Tensor]:
        return {"live keys": self._replay_operations(batch.inputs)[1]}


def _select_key(keys: list[int], fraction: float, remove: bool) -> int:
    """Return the key at `fraction` of `keys`. If `remove` is true, delete it by swapping with the last."""
    index = int(fraction * len(keys))
    key = keys[index]
    if remove:
        keys[index] = keys[-1]
        keys.pop()
    return key
