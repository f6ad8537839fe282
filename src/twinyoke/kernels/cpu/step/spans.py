"""What the two paged attention kernels share: their arguments, and which keys a query sees."""

from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.code import Code, Word
from ..codegen.rows import Strided
from ..codegen.values import F32, I8, I64, Index, Value, Variable
from ..codegen.vector import LOG2_E, exp2, tanh
from ..target import Target
from .pages import PAGE, Home, PageFormat

FAR = 1 << 30
"""Further back than any key."""
BIAS_MARGIN = 2 * PAGE
"""Keys and queries past the end are scored too, so a table of biases reaches this much further."""


class Span(NamedTuple):
    """Consecutive queries of one sequence, over which no head's window changes."""

    row: Word
    """Of the first, in the buffers of queries and of results."""
    count: Word
    position: Word
    table: Word
    """The address of the sequence's page table."""
    mask: Word
    """The address of a byte for each token of its pages: 1 if it is real, else 0."""
    first_real: Word
    has_gaps: Word
    """Whether padding may lie between real tokens."""
    windows: Word
    """The address of a `Window` for each query head of the model."""
    length: Word = 0
    """Of the whole sequence, if attention is bidirectional."""
    biases: Word = 0
    """The address of floats [head, query - key], from -length - BIAS_MARGIN up to the opposite, to add."""


class Window(NamedTuple):
    """The query at position i sees keys i - behind to i, and the first `sinks` real ones.

    If attention is bidirectional, it sees as far ahead as behind.
    """

    behind: Word
    sinks: Word
    cutoff: Word
    """A `skipping.cutoff_word`."""
    counts_real_tokens: Word
    """Whether `behind` leaves out the padding, so that a gap moves the window's start further back."""


class Arguments(NamedTuple):
    spans: Word
    queries: Word
    query_stride: Word
    """Words from row to row. A row has `PageFormat.query_words` for each head."""
    out: Strided
    first_head: Word
    """The number of this layer's first query head in the model."""
    homes: Word
    """The address of a `Home` for each of this layer's key/value heads."""
    pools: Word
    scale: float
    softcap: float
    sink_logits: Word
    """The address of a float for each query head: the score of a key that all queries see, with value 0."""

    def sink_weight(self, code: Code, head: Value, maximum: Value) -> Value:
        """Relative to 2^maximum. Where it is clamped, the result is zero to any precision."""
        return exp2((-maximum + code.pointer(self.sink_logits, F32)[head] * LOG2_E).min(120.0))

    def capped(self, scores: Value) -> Value:
        """Both are in units of log 2."""
        return tanh(scores * (1.0 / (self.softcap * LOG2_E))) * (self.softcap * LOG2_E)


@dataclass(frozen=True)
class LayerShape:
    format: PageFormat
    heads: int
    kv_heads: int
    is_capped: bool
    is_sparse: bool
    """Whether some head has a cutoff."""
    has_sink_logits: bool = False
    is_causal: bool = True
    has_biases: bool = False

    @property
    def group(self) -> int:
        """Query heads for each key/value head."""
        return self.heads // self.kv_heads


def weight_limit(target: Target) -> int:
    """Attention weights are rounded so that each group of a run sums to at most this, plus 4 from rounding.

    Their products with values of up to 127 then fit 16 bits. `sdot` takes only signed bytes.
    """
    return 127 if target.byte_dot == "sdot" else 254


class Sequence:
    """One span's view of one key/value head."""

    def __init__(
        self, code: Code, arguments: Arguments, span: Span, kv_head: Value, is_causal: bool = True
    ) -> None:
        self._code, self._arguments, self._span = code, arguments, span
        self._home = code.entry(Home, arguments.homes, kv_head)
        self.mask = code.pointer(span.mask, I8)
        self.end = span.position + span.count if is_causal else span.length
        self.first_page, self.last_page = span.first_real // PAGE, (self.end - 1) // PAGE

    def address(self, page: Value) -> Value:
        """For a page that was dropped it is invalid, and only fit to prefetch."""
        table = self._code.pointer(self._span.table, I64) + self._home.pool
        address: Value = table[page.min(self.last_page).max(0) * self._arguments.pools] + self._home.offset
        return address

    def window(self, head: Index) -> Window:
        return self._code.entry(Window, self._span.windows, self._arguments.first_head + head)

    def behind(self, head: Index, position: Value) -> Value:
        """How many positions back a head's query sees."""
        code, window, first = self._code, self.window(head), self._span.first_real
        behind = Variable(window.behind)
        with code.when((self._span.has_gaps > 0) & (window.counts_real_tokens > 0) & (behind < position)):
            key, wanted = Variable(position), Variable(window.behind)
            for _ in code.repeat_while(lambda: (wanted >= PAGE) & (key - PAGE >= first)):
                key.set(key - PAGE)
                wanted.set(wanted - (self.mask.load(key.get(), PAGE) > 0).count())
            for _ in code.repeat_while(lambda: (wanted > 0) & (key > first)):
                key.set(key - 1)
                wanted.set(wanted - self.mask[key.get()].to(I64))
            behind.set(position - key)
        return behind.get()

    def sinks_end(self, head: Index) -> Value:
        """The position that follows a head's sinks."""
        code, window = self._code, self.window(head)
        key, found = Variable(self._span.first_real), Variable(code.integer(0))
        for _ in code.repeat_while(lambda: (found < window.sinks) & (key < self.end)):
            found.set(found + self.mask[key.get()].to(I64))
            key.set(key + 1)
        end: Value = (window.sinks > 0).select(key, 0)
        return end


def sees_page(first_key: Value, position: Value, behind: Value, sinks_end: Value) -> Value:
    """Whether a page that is not in the future matters to the query at `position`, or to any later one."""
    return (first_key < sinks_end) | (first_key + PAGE > position - behind)
