"""Move square blocks between a caller's tensor and scratch, where they lie transposed: a lane is a row."""

from dataclasses import dataclass

from ..codegen.code import Code, Matrix
from ..codegen.values import Index, Value, Variable
from ..codegen.vector import transposed
from ..matmul.packing import pack
from .elements import Elements


@dataclass(frozen=True)
class Blocks:
    code: Code
    elements: Elements
    dtype: str
    tensor: Matrix

    def read(self, top: Value, rows: Value, left: Index, columns: Index) -> Matrix:
        """Lanes past `rows` repeat the last."""
        code, lanes, corner = self.code, self.tensor.lanes, self.tensor.offset(top, left)
        block = Matrix(code.scratch(lanes * lanes, self.elements.held(self.dtype)), lanes, lanes)
        pack(code, corner, block, rows, columns, lambda stored: self.elements.widen(stored, self.dtype))
        return block

    def write(self, block: Matrix, top: Value, rows: Value, left: Value, columns: Value) -> None:
        """Whole blocks go as vectors, if the tensor's rows or its columns are contiguous."""
        code, lanes, corner = self.code, self.tensor.lanes, self.tensor.offset(top, left)
        done = Variable(code.integer(0))
        is_whole = rows.equals(lanes) & columns.equals(lanes)
        with code.when(is_whole & code.integer(corner.row_stride).equals(1)):
            done.set(rows)
            for column in code.range(0, lanes):
                corner[0, column] = self.elements.narrow(block[column, 0], self.dtype)
        with code.when(is_whole & code.integer(corner.column_stride).equals(1)):
            done.set(rows)
            for i, vector in enumerate(transposed([block[j, 0] for j in range(lanes)])):
                corner[i, 0] = self.elements.narrow(vector, self.dtype)
                corner.at(i + lanes).prefetch()
        for row in code.range(done.get(), rows):
            for column in code.range(0, columns):
                corner[row, column] = self.elements.narrow(block.scalar(column, row), self.dtype)
