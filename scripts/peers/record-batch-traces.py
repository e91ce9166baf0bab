"""Records mlx-lm's BatchKVCache and BatchRotatingKVCache under a server's moves, for test/peers.

Each token has an id, from which its keys and values follow, so a trace lists only ids. Padding
that is fed in has the id -1, and the zeros that a cache pads with read as 0.
"""

import json
import random
from itertools import count
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import BatchKVCache, BatchRotatingKVCache, KVCache, RotatingKVCache

FIXTURES = Path(__file__).resolve().parents[2] / "test/fixtures/mlx-traces"
HEADS, KEY_SIZE, VALUE_SIZE = 2, 4, 3
PADDING = -1
MAX_ROWS = 4
# File name: the window, the longest prompt, and the seed.
TRACES = {
    "full": (None, 9, 1),
    "full-long": (None, 24, 2),
    "window-4": (4, 9, 3),
    "window-9": (9, 7, 4),
    "window-20": (20, 7, 5),
}


def heads_of(ids, size):
    """[batch, tokens] ids as [batch, heads, tokens, size]: value i of a token is id * (i + 1)."""
    factors = np.arange(1, HEADS * size + 1, dtype=np.float32).reshape(1, HEADS, 1, size)
    return np.array(ids, dtype=np.float32)[:, None, :, None] * factors


def ids_of(keys, values):
    """The inverse, which checks every value."""
    ids = np.array(keys)[:, 0, :, 0].astype(int).tolist()
    np.testing.assert_array_equal(np.array(keys), heads_of(ids, KEY_SIZE))
    np.testing.assert_array_equal(np.array(values), -heads_of(ids, VALUE_SIZE))
    return ids


class Recorder:
    """Makes each move on the caches "batch" and "new", and notes it with what it gave."""

    def __init__(self, window, longest_prompt, seed):
        self.window = window
        self.longest_prompt = longest_prompt
        self.random = random.Random(seed)
        self.ids = count(1)
        self.caches = {}
        self.steps = []

    @property
    def batch(self):
        return self.caches["batch"]

    @property
    def offsets(self):
        return self.batch.offset.tolist()

    def note(self, op, name="batch", **fields):
        self.steps.append(dict(op=op, cache=name, **fields))

    def note_contents(self, name="batch"):
        cache = self.caches[name]
        offsets = cache.offset.tolist()
        rows = [cache.extract(row) for row in range(len(offsets))]
        rows = [ids_of(row.keys, row.values)[0] for row in rows]
        self.note("check", name, offsets=offsets, leftPad=cache.left_padding.tolist(), rows=rows)

    def fresh_ids(self, length):
        return [next(self.ids) for _ in range(length)]

    def append(self, name, ids):
        cache = self.caches[name]
        if self.window and len(ids[0]) > 1:
            # The update does this first. Asked before it, mlx-lm 0.32 gives a mask that is off by
            # one, and hides the first token of each padded row in a ring that has wrapped.
            cache._temporal_order()
        mask = cache.make_mask(len(ids[0]), window_size=self.window, return_array=True)
        keys, values = heads_of(ids, KEY_SIZE), -heads_of(ids, VALUE_SIZE)
        fetched = ids_of(*cache.update_and_fetch(mx.array(keys), mx.array(values)))
        mask = [["".join(map(str, query)) for query in row[0]] for row in np.array(mask, dtype=int)]
        self.note("append", name, ids=ids, fetched=fetched, mask=mask)

    def prefill(self, name, rows, side):
        lengths = [self.random.randint(2, self.longest_prompt) for _ in range(rows)]
        width = max(lengths)
        padding = [width - length for length in lengths]
        pairs = [(self.fresh_ids(length), [PADDING] * (width - length)) for length in lengths]
        if side == "left":
            self.caches[name].prepare(left_padding=padding)
            self.note("prepare", name, lengths=lengths, leftPadding=padding)
            ids = [pad + tokens for tokens, pad in pairs]
        else:
            self.caches[name].prepare(lengths=lengths, right_padding=padding)
            self.note("prepare", name, lengths=lengths)
            ids = [tokens + pad for tokens, pad in pairs]
        # In two chunks, unless one would be a single column, which a ring takes for decoding.
        cuts = [0, self.random.randint(2, width - 2), width] if width >= 4 else [0, width]
        for start, end in zip(cuts, cuts[1:]):
            self.append(name, [row[start:end] for row in ids])
        self.caches[name].finalize()
        self.note("finalize", name)

    def start(self, name, rows, side):
        none = [0] * rows
        cache = BatchRotatingKVCache(self.window, none) if self.window else BatchKVCache(none)
        self.caches[name] = cache
        self.note("create", name)
        self.prefill(name, rows, side)
        self.note_contents(name)

    def decode(self, tokens=1):
        self.append("batch", [self.fresh_ids(tokens) for _ in self.offsets])

    def decode_run(self):
        for _ in range(self.random.randint(1, 5)):
            self.decode()

    def draft(self):
        self.decode(3)
        # mlx-lm cannot trim a ring that has wrapped.
        if self.batch.is_trimmable():
            self.note("trim", count=self.batch.trim(self.random.randint(1, 2)))

    def admit(self):
        if len(self.offsets) + 2 > MAX_ROWS:
            self.retire()
        self.start("new", 2, self.random.choice(["left", "right"]))
        if self.random.random() < 0.5:
            self.append("new", [self.fresh_ids(1), self.fresh_ids(1)])
        self.batch.extend(self.caches.pop("new"))
        self.note("extend", other="new")

    def retire(self):
        keep = self.random.sample(range(len(self.offsets)), min(2, len(self.offsets)))
        self.batch.filter(keep)
        self.note("filter", keep=keep)

    def next_turn(self):
        self.prefill("batch", len(self.offsets), "right")

    def regroup(self):
        """A new batch of two extracted rows, with an empty one between them."""
        first, second = self.random.sample(range(len(self.offsets)), 2)
        empty = RotatingKVCache(self.window) if self.window else KVCache()
        rows = [self.batch.extract(first), empty, self.batch.extract(second)]
        self.caches["batch"] = type(self.batch).merge(rows)
        self.note("merge", rows=[first, None, second])

    def run(self):
        self.start("batch", 3, "left")
        moves = [self.draft, self.admit, self.retire, self.next_turn, self.regroup] * 2
        self.random.shuffle(moves)
        for move in [self.draft, *moves]:
            move()
            self.note_contents()
            self.decode_run()
        self.note_contents()
        return self.steps


def main():
    for name, (window, longest_prompt, seed) in TRACES.items():
        steps = Recorder(window, longest_prompt, seed).run()
        lines = ",\n".join(json.dumps(step, separators=(",", ":")) for step in steps)
        text = f'{{"window":{json.dumps(window)},"steps":[\n{lines}\n]}}\n'
        (FIXTURES / f"{name}.json").write_text(text)


if __name__ == "__main__":
    main()
