"""What the kernels of layers with a state share: a chunk's tokens of each sequence, in the order of time."""

from typing import NamedTuple

from ..codegen.code import Code, Matrix, Word
from ..codegen.values import F32, Index, Pointer, Value


class Stream(NamedTuple):
    """A sequence's rows are two runs, since a chunk has the rows whose results are wanted first."""

    count: Word
    early_count: Word
    early_row: Word
    late_row: Word
    before: Word
    """The address of the sequence's states, of all layers. They are only read, so others may share them."""
    after: Word
    """Where the new ones go."""


class Arguments(NamedTuple):
    streams: Word
    x: Word
    x_stride: Word
    out: Word
    out_stride: Word
    state_offset: Word
    """Of this layer's. It and the strides count floats."""


class Tokens:
    """One stream, as a kernel sees it."""

    def __init__(self, code: Code, arguments: Arguments, number: Value) -> None:
        self._stream = stream = code.entry(Stream, arguments.streams, number)
        self._x = Matrix(code.pointer(arguments.x, F32), arguments.x_stride, code.lanes)
        self._out = Matrix(code.pointer(arguments.out, F32), arguments.out_stride, code.lanes)
        self.count: Value = stream.count
        self.before = code.pointer(stream.before, F32) + arguments.state_offset
        self.after = code.pointer(stream.after, F32) + arguments.state_offset

    def _row(self, token: Index) -> Value:
        stream = self._stream
        row: Value = (stream.early_count > token).select(
            stream.early_row, stream.late_row - stream.early_count
        )
        return row + token

    def input(self, token: Index) -> Pointer:
        return self._x.at(self._row(token))

    def output(self, token: Index) -> Pointer:
        return self._out.at(self._row(token))
