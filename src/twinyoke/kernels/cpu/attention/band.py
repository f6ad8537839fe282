"""The keys of full and window heads, for the flash loop: a band around each query, and the sinks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..codegen.code import Code, Word, round_up
from ..codegen.values import I32, Index, Value, Variable
from ..target import Target
from .operands import Sequence
from .skipping import cutoff_of
from .softmax import FlashLoop, KeyBlock, KeyChoice, Sight


class Band(NamedTuple):
    """One query head: the query at position i sees keys i - behind to i + ahead, and the sinks."""

    head: Word
    kv_head: Word
    behind: Word
    ahead: Word
    sinks: Word
    cutoff: Word
    """A `skipping.cutoff_word`."""

    @staticmethod
    def read(code: Code, table: Value, index: Index) -> "Band":
        return code.entry(Band, table, index)


def tiling_for(band: Band, target: Target) -> Target:
    """A tile scores every key that any of its queries sees, so a short window wants a narrow tile. So
    does a sparse head, whose tile visits every key that any query keeps."""
    if target.lanes < 16 or (band.behind + band.ahead >= 8 * target.tile_columns and not band.cutoff):
        return target
    return replace(target, tile_vectors=1, tile_rows=target.tile_rows * target.tile_vectors)


class Arguments(NamedTuple):
    """These follow the flash loop's arguments."""

    bands: Word
    """The address of an int64 table with a Band in each row."""
    batch: Word


class BandedKeys(KeyChoice):
    """Units count the rows of the batch within each band."""

    def __init__(self, loop: FlashLoop) -> None:
        super().__init__(loop)
        self.arguments = self.code.arguments(Arguments)

    def start(self, unit: Value, first: Value, count: Value) -> tuple[Sequence, Value]:
        code, operands, batch = self.code, self.loop.arguments.operands, self.arguments.batch
        self.band = Band.read(code, self.arguments.bands, unit // batch)
        self.sequence = Sequence(code, operands, self.loop.sizes, unit % batch, self.band.kv_head)
        self.cutoff = cutoff_of(self.band.cutoff)
        self.position, self.count = first + operands.keys - operands.queries, count
        return self.sequence, self.band.head

    def blocks(self, tiles: Value) -> Iterator[KeyBlock]:
        """First the window, over the keys that follow the sinks; then the sinks, with no limit behind."""
        code, band, position, width = self.code, self.band, self.position, self.loop.width
        operands, scoring = self.loop.arguments.operands, self.loop.arguments.scoring
        first_real = self.sequence.after_real_keys(1) - 1
        sinks_end = self.sequence.after_real_keys(band.sinks).min(operands.keys).max(first_real)
        for part in code.range(0, 2):
            sinks = part.equals(1)
            self.behind = sinks.select(operands.keys, band.behind).min(operands.keys)
            self.ahead = sinks.select(scoring.sinks_ahead, band.ahead).min(operands.keys + operands.queries)
            start = sinks.select(first_real, sinks_end).max(position - self.behind)
            stop = sinks.select(sinks_end, operands.keys).min(position + self.count + self.ahead)
            for first, following in self.loop.block_starts(start, stop):
                end = stop.min(first + self.loop.block)
                reached = (((end + self.behind - position) + width - 1) // width).min(tiles)
                yield KeyBlock(first, end - first, following, stop, reached)

    def sight(self, tile: Value, block: KeyBlock) -> Sight:
        width, position = self.loop.width, self._position_in(block, tile)
        low, high = (position - self.behind).max(0) & -2, (position + width + self.ahead).min(block.size)
        # Most visits of a full head lie wholly inside the band.
        inside = (low >= position + width - 1 - self.behind) & (high - 1 <= position + self.ahead)
        return Sight(low, high - low, inside)

    def mask(self, tile: Value, block: KeyBlock, sight: Sight, maxima: list[Variable]) -> None:
        code, loop, span = self.code, self.loop, self.behind + self.ahead
        slack = self._position_in(block, tile) + self.ahead - sight.low  # The first query's last row.
        for row in code.range(0, round_up(sight.size, 2)):
            # A key that is not real is put out of every query's reach.
            room = code.lane_numbers((loop.real[sight.low + row] > 0.0).select(slack - row, -loop.width))
            for maximum, column in zip(maxima, loop.columns, strict=True):
                visible = (room + column).within(span.to(I32))
                # A minimum, because LLVM merges a select with the running maximum into a slow chain.
                ceiling = visible.select(code.vector(math.inf), -math.inf)
                loop.scores[row, column] = score = ceiling.min(loop.scores[row, column])
                maximum.set(maximum.max(score))

    def _position_in(self, block: KeyBlock, tile: Value) -> Value:
        """Of a tile's first query, counted from the block's first key."""
        position: Value = self.position + tile * self.loop.width - block.first
        return position
