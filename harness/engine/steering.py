"""The rows of an open-ended search: a profile's plan, between rows aimed at the adapter's lines that have not run."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

from hypothesis import strategies as st

from harness.engine.adapter_lines import AdapterLines
from harness.space.knobs import WEIGHTS, Space
from harness.space.rows import Choice, Row
from harness.space.strategies import coin_flips_below, examples, in_class, rows

T = TypeVar("T")
Planned = tuple[Row, Sequence[str]]

# An adapter reads TL's names for the sizes, and the knobs have HF's.
_KNOBS_OF = {
    "n_layers": ("layers", "n_layer", "depth"),
    "n_heads": ("heads", "n_head", "group_size"),
    "n_key_value_heads": ("value_heads", "kv_heads", "group_size"),
    "d_model": ("hidden_size", "n_embd"),
    "d_head": ("head_dim", "d_kv"),
    "d_mlp": ("intermediate_size", "ffn_dim"),
    "d_vocab": ("vocab_size",),
    "act_fn": ("act", "activation", "activation_function"),
    "eps": ("eps", "epsilon"),
}


class Steering:
    def __init__(self, space: Space, lines: AdapterLines, seed: int) -> None:
        self._space, self._lines, self._random = space, lines, random.Random(seed)
        self._knobs = {name: knob for name, knob in space.knobs.items() if name not in space.pinned}

    def rows(self, planned: list[Planned]) -> Iterator[Planned]:
        """Without end. A short turn reaches only the first rows, so the plan is shuffled."""
        takers = [names for _, names in planned]
        fruitful: Row = {}  # The last row that ran new lines. What lies behind one condition may need another.
        fresh = (
            (self._draw(rows(self._knobs, coin_flips_below)), self._random.choice(takers)) for _ in itertools.count()
        )
        for usual in itertools.chain(self._random.sample(planned, len(planned)), fresh) if planned else ():
            for row, names in [usual, *self._aimed(fruitful, takers)]:
                before = self._lines.count()
                yield self._with_new_weights(row) | self._space.pinned, names
                fruitful = row if self._lines.count() < before else fruitful

    def _aimed(self, fruitful: Row, takers: list[Sequence[str]]) -> list[Planned]:
        """Half of the time, a row that moves the knobs which the way to one unexecuted line depends on."""
        targets = list(filter(None, map(self._knobs_named, self._lines.deciding_names())))
        if not targets or self._random.random() < 0.5:
            return []
        row = dict(self._random.choice([{}, fruitful]))
        for name in self._random.choice(targets):
            knob = self._knobs[name]  # Its rare and extreme classes are as likely as the common ones.
            row[name] = self._draw(in_class(knob, self._random.randrange(len(knob.values)), coin_flips_below))
        return [({name: choice for name, choice in row.items() if choice.kind}, self._random.choice(takers))]

    def _knobs_named(self, names: set[str]) -> list[str]:
        endings = tuple(ending for name in names for ending in _KNOBS_OF.get(name, ()))
        return [knob for knob in self._knobs if knob.rpartition(".")[2] in names or knob.endswith(endings)]

    def _with_new_weights(self, row: Row) -> Row:
        weights = self._knobs.get(WEIGHTS)
        return row | {WEIGHTS: Choice(self._random.randrange(1, weights.ordinary))} if weights else row

    def _draw(self, strategy: st.SearchStrategy[T]) -> T:
        return examples(strategy, 1, self._random.getrandbits(32))[0]
