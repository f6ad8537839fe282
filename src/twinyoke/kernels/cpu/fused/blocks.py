"""Move square blocks between a caller's tensor and scratch, where they lie transposed: a lane is a row."""

from dataclasses import dataclass

from ..codegen.code import Code, Matrix
from ..codegen.values import Value, Variable
from ..codegen.vector import transposed
from .elements import Elements


@dataclass(frozen=True)
class Blocks:
    code: Code
    elements: Elements
    dtype: str
    tensor: Matrix

    def column(self, top: Value, rows: Value, column: Value) -> Value:
        """One column, element by element. Lanes past `rows` repeat the last."""
        lanes, held = self.tensor.lanes, self.elements.held(self.dtype)
        gathered = self.code.scratch(lanes, held)
        for lane in self.code.range(0, lanes):
            element = self.tensor.scalar(top + lane.min(rows - 1), column)
            gathered[lane] = self.elements.widen(element, self.dtype)
        return gathered.load(0, lanes)

    def read(self, top: Value, rows: Value, left: Value, columns: Value) -> Matrix:
        code, lanes, corner = self.code, self.tensor.lanes, self.tensor.offset(top, left)
        block = Matrix(code.scratch(lanes * lanes, self.elements.held(self.dtype)), lanes, lanes)
        by_rows = code.integer(corner.column_stride).equals(1) & columns.equals(lanes)
        by_columns = code.integer(corner.row_stride).equals(1) & rows.equals(lanes)
        with code.either(by_rows) as (then, otherwise):
            with then:
                lines = [corner[(rows - 1).min(row), 0] for row in range(lanes)]
                for j, vector in enumerate(transposed([self.elements.widen(x, self.dtype) for x in lines])):
                    block[j, 0] = vector
            with otherwise:
                for column in code.range(0, columns):
                    with code.either(by_columns) as (contiguous, scattered):
                        with contiguous:
                            block[column, 0] = self.elements.widen(corner[0, column], self.dtype)
                        with scattered:
                            block[column, 0] = self.column(top, rows, left + column)
        return block

    def write(self, block: Matrix, top: Value, rows: Value, left: Value, columns: Value) -> None:
        """The tensor's rows are contiguous."""
        code, lanes, corner = self.code, self.tensor.lanes, self.tensor.offset(top, left)
        done = Variable(code.integer(0))
        with code.when(rows.equals(lanes) & columns.equals(lanes)):
            done.set(rows)
            for i, vector in enumerate(transposed([block[j, 0] for j in range(lanes)])):
                corner[i, 0] = self.elements.narrow(vector, self.dtype)
                corner.at(i + lanes).prefetch()
        for row in code.range(done.get(), rows):
            for column in code.range(0, columns):
                corner[row, column] = self.elements.narrow(block.scalar(column, row), self.dtype)
