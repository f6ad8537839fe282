"""Any fused operator as one kernel. A task takes a block of rows through all of its sweeps.

Everything is computed transposed, so that a lane is a row. Reductions then run down a buffer with no sum
across lanes, and a weight's elements are broadcast from where they lie, in `nn.Linear`'s layout: a model
needs no second copy of them. A weight that must be converted or dequantised is staged in L1, in strips as
high as the register tile.

The loops of its products are not those of `matmul/panels.py`, so that results stay in scratch from one op to
the next. On 4096 tokens, a gated MLP of 128 x 512 is 1.2 times as fast as three `matmul` calls with torch's
activation, and one of 576 x 1536 is 1.03 times (measured on one core of a 2.0 GHz Skylake Xeon).

Arguments: the address of the table in `buffers.py`, of each tensor, and then each number.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from twinyoke.kernels.operator import FLOATS, REDUCTIONS, TENSORS, Op, Operator, Sweep

from ..codegen.code import Code, Matrix, round_up
from ..codegen.elementary import exp
from ..codegen.values import F32, F64, I8, I16, I32, I64, Index, Pointer, Value, Variable
from ..codegen.vector import bf16_pairs, from_bf16, to_bf16
from ..matmul.blocking import by_place, chunk_size
from ..matmul.microkernel import microkernel
from .blocks import Blocks
from .buffers import MAX_DEPTH, Buffer, Panels, Role, Sizes, buffers_of, is_paired, left_of
from .elements import STORED, Elements


@dataclass(frozen=True)
class Fused:
    operator: Operator

    def __str__(self) -> str:
        return f"a fused operator ({self.operator})"

    def emit(self, code: Code) -> None:
        emitter = _Emitter(code, self.operator)
        for task in code.tasks():
            emitter.start(task)
            for sweep in self.operator.sweeps:
                emitter.sweep(sweep)


class _Emitter:
    def __init__(self, code: Code, operator: Operator) -> None:
        self.code, self.operator, self.ops = code, operator, operator.ops
        self.real = F64 if operator.is_double else F32
        self.elements = Elements(code.builder, self.real)
        self.lanes = code.lanes_of(self.real)
        self.strip_rows, self.vectors = code.target.long_tile
        self.height = self.vectors * self.lanes

        inputs = {int(op.value): op.dtype for op in self.ops if op.name in TENSORS}
        self.first_output = len(inputs)
        self.dtypes = [inputs[i] for i in sorted(inputs)] + [self.ops[i].dtype for i in operator.outputs]
        self.table = code.pointer(code.word(), I64)
        self.addresses = [code.word() for _ in self.dtypes]
        self.numbers = [code.word() for _ in operator.named(["number"])]
        self.sizes = Sizes(*self._read(len(Sizes._fields)))
        self.widths = self._read(len(self.ops))
        scratch, self.buffers = code.scratch(0, I8), {}
        for buffer in buffers_of(operator, code.target):
            start, columns = self._read(2)
            element = I32 if "pairs" in buffer.role else self.real
            self.buffers[buffer] = Panels((scratch + start).view(element), columns, self.lanes, self.height)
        self.strides = [self._read(2) for _ in self.dtypes]
        self.strip = code.matrix(self.strip_rows, MAX_DEPTH, self.real, skew=True)

    def _read(self, count: int) -> list[Value]:
        words = [self.table[i] for i in range(count)]
        self.table += count
        return words

    def start(self, task: Value) -> None:
        code, sizes = self.code, self.sizes
        blocks = (sizes.rows + sizes.tile_rows - 1) // sizes.tile_rows
        self.part = task % sizes.parts
        self.top = task // sizes.parts % blocks * sizes.tile_rows
        self.rows = (sizes.rows - self.top).min(sizes.tile_rows)
        item, offsets = Variable(task // sizes.parts // blocks), [Variable(task * 0) for _ in self.dtypes]
        for dimension in code.range(0, sizes.batch_dimensions):
            line = self.table + dimension * (1 + len(offsets))
            for i, offset in enumerate(offsets):
                offset.set(offset + item % line[0] * line[1 + i])
            item.set(item // line[0])
        self.tensors: list[Matrix] = []
        for i, (row_stride, column_stride) in enumerate(self.strides):
            start = code.pointer(self.addresses[i], STORED[self.dtypes[i]]) + offsets[i].get()
            self.tensors.append(Matrix(start, row_stride, self.lanes, column_stride))

    def blocks(self, tensor: float) -> Blocks:
        return Blocks(self.code, self.elements, self.dtypes[int(tensor)], self.tensors[int(tensor)])

    def buffer(self, role: Role, op: int, row: Value) -> Matrix:
        return self.buffers[Buffer(role, op)].at(row)

    def full(self, number: float) -> Value:
        return Value(self.code.builder, self.real(number)).splat(self.lanes)

    def scalar(self, op: Op, row: Index = 0, column: Index = 0) -> Value:
        """A number, a constant, or an element of a tensor."""
        if op.name in TENSORS:
            return self.elements.widen(self.tensors[int(op.value)].scalar(row, column), op.dtype)
        if op.name == "constant":
            return self.elements.constant(op.value, op.dtype)
        word = self.numbers[int(op.value)]
        return (word.bits_as(F64) if op.dtype in FLOATS else word).to(self.elements.held(op.dtype))

    def evaluate(self, order: list[int], values: dict[int, Value]) -> dict[int, Value]:
        """Add to `values` the elementwise ops in `order` that it lacks."""
        for i in order:
            if i not in values:
                values[i] = self.elements.apply(self.ops[i], [values[arg] for arg in self.ops[i].args])
        return values

    def sweep(self, sweep: Sweep) -> None:
        code, width = self.code, self.widths[sweep.along]
        first, stop = code.integer(0), width
        if sweep.divides:
            share = round_up((width + self.sizes.parts - 1) // self.sizes.parts, 16)
            first, stop = self.part * share, width.min((self.part + 1) * share)
        attends = self.operator.named(["attend"], sweep.folds)
        for row in code.range(0, round_up(self.rows, self.height // 2), self.lanes):
            for i in sweep.folds:
                state = self.buffer("row", i, row)
                state[0, 0] = self.full(0.0 if self.ops[i].name == "sum" else -math.inf)
                state[1, 0] = self.full(0.0)
            for i in attends:
                for column in code.range(0, self.widths[i] + self.strip_rows):
                    self.buffer("whole", i, row)[column, 0] = self.full(0.0)

        for left in code.range(first, stop, self.sizes.tile_columns):
            columns = (stop - left).min(self.sizes.tile_columns)
            for i in self.operator.named(["product"], set(sweep.ops) - set(sweep.loads)):
                self.multiply(i, "tile", (left, columns), (code.integer(0), self.widths[self.ops[i].args[0]]))
            # Rows that pad the last panel repeat the last real one, since garbage can be slow to multiply.
            padded = round_up(self.rows, self.height // 2) if sweep.lefts or attends else self.rows
            for row in code.range(0, padded, self.lanes):
                self.vector_stage(sweep, row, left, columns)
                for i in attends:
                    self.exponentiate(i, row, columns)
            for i in attends:
                self.multiply(i, "whole", (code.integer(0), self.widths[i]), (left, columns))

        for i in attends:
            for row in code.range(0, self.rows, self.lanes):
                sums, total = self.buffer("whole", i, row), self.buffer("row", i, row)[1, 0]
                for column in code.range(0, self.widths[i]):
                    sums[column, 0] = sums[column, 0] / total

    def multiply(
        self, product: int, into: Role, columns: tuple[Value, Value], depth: tuple[Value, Value]
    ) -> None:
        """The matrix stage. Each pair is (first, count). A tile is overwritten; whole sums are added to."""
        code, per_word = self.code, 2 if is_paired(self.operator, product, self.code.target) else 1
        left = self.buffers[left_of(self.operator, product, code.target)]
        chunk = chunk_size(depth[1], self.sizes.tile_depth, 32)
        for done in code.range(0, depth[1], chunk):
            count = (depth[1] - done).min(chunk)
            words, adds = (count + (per_word - 1)) // per_word, done + int(into == "whole") > 0
            for column in code.range(0, columns[1], self.strip_rows):
                place = (columns[0] + column, depth[0] + done)
                strip = self.strip_of(product, *place, count)
                for row in code.range(0, self.rows, self.height):
                    operand = left.at(row).offset(done // per_word)
                    corner = self.buffer(into, product, row).offset(column)
                    ahead = self.prefetcher(product, *place, row // self.height, per_word)
                    with code.either(self.rows - row > self.height // 2) as branches:
                        for branch, vectors in zip(branches, (self.vectors, self.vectors // 2), strict=True):
                            with branch:
                                sums = microkernel(
                                    code, strip, operand, self.strip_rows, vectors, words, ahead
                                )
                                self.put(sums, corner, adds)

    def put(self, sums: list[list[Value]], corner: Matrix, adds: Value) -> None:
        places = by_place(sums, self.lanes).items()
        with self.code.either(adds) as (add, overwrite):
            with add:
                for place, total in places:
                    corner[place] = corner[place] + total
            with overwrite:
                for place, total in places:
                    corner[place] = total

    def prefetcher(
        self, product: int, column: Value, first: Value, panel: Value, per_word: int
    ) -> Callable[[Value], None]:
        """Each panel asks for half of the next strip, a little at a time: a burst would stall the core."""
        half, right = self.strip_rows // 2, self.operator.needed([self.ops[product].args[1]])
        corners = [
            self.tensors[int(self.ops[i].value)].offset(column + self.strip_rows + panel % 2 * half, first)
            for i in self.operator.named(["weight"], right)
            if self.ops[i].wide
        ]

        def prefetch(step: Value) -> None:
            for corner in corners:
                for line in range(half):
                    (corner.at(line) + step * per_word).prefetch()

        return prefetch

    def strip_of(self, product: int, column: Value, first: Value, count: Value) -> Matrix:
        """A weight that needs no conversion is read where it lies, unless the strip passes its edge."""
        code, right = self.code, self.ops[self.ops[product].args[1]]
        paired = is_paired(self.operator, product, code.target)
        element = I32 if paired else self.real
        if right.name != "weight" or not right.wide or not (paired or STORED[right.dtype] == self.real):
            self.stage(product, column, first, count)
            return Matrix(self.strip.start.view(element), self.strip.row_stride, self.lanes)
        weight = self.tensors[int(right.value)]
        stride, in_place = code.integer(weight.row_stride), column + self.strip_rows <= self.widths[product]
        if paired:
            stride, in_place = stride // 2, in_place & ((stride | count) & 1).equals(0)
        with code.when(~in_place):
            self.stage(product, column, first, count)
        start = code.builder.select(in_place.raw, weight.at(column, first).raw, self.strip.start.raw)
        return Matrix(
            Pointer(code.builder, start, element), in_place.select(stride, self.strip.row_stride), self.lanes
        )

    def stage(self, product: int, column: Value, first: Value, count: Value) -> None:
        """Evaluate a strip of a product's right side. Its weights are contiguous along the depth."""
        code, right = self.code, self.ops[product].args[1]
        order, paired = list(self.operator.needed([right])), is_paired(self.operator, product, code.target)
        whole = count // self.lanes * self.lanes
        for line in code.range(0, self.strip_rows):
            row = (column + line).min(self.widths[product] - 1)
            into = self.strip.at(line).view(I16 if paired else self.real)
            fixed = {i: self.scalar(self.ops[i], row) for i in order if not self.ops[i].args}

            def put(offset: Value, lanes: int | None) -> None:
                values = {i: value.splat(lanes) if lanes else value for i, value in fixed.items()}
                for i in fixed:
                    if self.ops[i].wide:
                        stored = self.tensors[int(self.ops[i].value)].at(row).load(first + offset, lanes)
                        values[i] = self.elements.widen(stored, self.ops[i].dtype)
                value = self.evaluate(order, values)[right]
                into[offset] = self.elements.narrow(value, "bfloat16") if paired else value

            for offset in code.range(0, whole, self.lanes):
                put(offset, self.lanes)
            for offset in code.range(whole, count):
                put(offset, None)
            if paired:
                into[count] = 0

    def vector_stage(self, sweep: Sweep, row: Value, left: Value, columns: Value) -> None:
        """One vector's worth of rows of a tile, in square blocks."""
        code, ops, lanes = self.code, self.ops, self.lanes
        real_row = row.min((self.rows - 1) // lanes * lanes)
        top, rows = self.top + real_row, (self.rows - real_row).min(lanes)
        narrow = {}
        for i in (i for i in sweep.ops if not ops[i].wide):
            if ops[i].name in REDUCTIONS:
                narrow[i] = self.buffer("row", i, real_row)[0, 0]
            elif ops[i].name == "input":
                narrow[i] = self.blocks(ops[i].value).read(top, rows, 0, 1)[0, 0]
            elif not ops[i].args:
                narrow[i] = self.scalar(ops[i]).splat(lanes)
        self.evaluate([i for i in sweep.ops if not ops[i].wide], narrow)

        lefts = {left_of(self.operator, i, code.target) for i in self.operator.named(["product"])}
        whole = {*sweep.keeps, *(i for i in sweep.lefts if Buffer("whole", i) in lefts)}
        paired = [i for i in sweep.lefts if Buffer("pairs", i) in lefts]
        leaving = {
            i: Matrix(code.scratch(lanes * (lanes + 1), self.elements.held(ops[i].dtype)), lanes, lanes)
            for i in {*paired, *(self.operator.outputs[place] for place in sweep.stores)}
        }
        # A sum is taken over each block, then each tile, then the row, so that its error grows slowly.
        folds = {i: Variable(self.full(0.0 if ops[i].name == "sum" else -math.inf)) for i in sweep.folds}
        for block in code.range(0, columns, lanes):
            count, first = (columns - block).min(lanes), left + block
            sources = {i: self.buffer("whole", i, real_row).offset(first) for i in sweep.loads}
            for i in (i for i in sweep.ops if ops[i].wide and i not in sources):
                if ops[i].name == "product":
                    sources[i] = self.buffer("tile", i, real_row).offset(block)
                elif ops[i].name == "input":
                    sources[i] = self.blocks(ops[i].value).read(top, rows, first, count)
            sums = {i: Variable(self.full(0.0)) for i in self.operator.named(["sum"], folds)}
            for j in code.range(0, count):
                values = dict(narrow)
                for i, source in sources.items():
                    values[i] = self.elements.rounded(source[j, 0], ops[i].dtype)
                for i in self.operator.named(["shared"], set(sweep.ops) - set(narrow)):
                    values[i] = self.scalar(ops[i], 0, first + j).splat(lanes)
                self.evaluate(list(sweep.ops), values)
                for i in sorted(whole):
                    self.buffer("whole", i, row)[first + j, 0] = values[i]
                for i, matrix in leaving.items():
                    matrix[j, 0] = values[i]
                for i, fold in (folds | sums).items():
                    fold.set(self.combine(i)(fold.get(), values[ops[i].args[0]]))
                    if ops[i].name == "attend":
                        self.buffer("tile", i, row)[block + j, 0] = values[ops[i].args[0]]
            for i, total in sums.items():
                folds[i].set(folds[i] + total)
            for i in paired:
                self.pair(leaving[i], count, self.buffer("pairs", i, row).offset(first // 2))
            with code.when(row < self.rows):
                for place in sweep.stores:
                    output = self.blocks(self.first_output + place)
                    output.write(leaving[self.operator.outputs[place]], top, rows, first, count)
        for i, fold in folds.items():
            state = self.buffer("row", i, row)
            state[2 if ops[i].name == "attend" else 0, 0] = self.combine(i)(state[0, 0], fold.get())

    def combine(self, fold: int) -> Callable[[Value, Value], Value]:
        if self.ops[fold].name == "attend":  # A NaN reaches the result through its exponential.
            return Value.max
        op = Op("add" if self.ops[fold].name == "sum" else "maximum", self.ops[fold].dtype)
        return lambda a, b: self.elements.apply(op, [a, b])

    def pair(self, source: Matrix, count: Value, into: Matrix) -> None:
        source[count, 0] = self.full(0.0)
        for pair in self.code.range(0, (count + 1) // 2):
            into[pair, 0] = bf16_pairs(source[pair * 2, 0], source[pair * 2 + 1, 0])

    def exponentiate(self, attend: int, row: Value, columns: Value) -> None:
        """Turn a tile of scores into weights, and bring the sums so far to the new maximum."""
        code, paired = self.code, is_paired(self.operator, attend, self.code.target)
        state, scores = self.buffer("row", attend, row), self.buffer("tile", attend, row)
        maximum = state[2, 0]
        shift = maximum.equals(-math.inf).select(0.0, maximum)
        decay, total = exp(state[0, 0] - shift), Variable(self.full(0.0))
        for column in code.range(0, columns):
            weight = exp(scores[column, 0] - shift)
            scores[column, 0] = weight = from_bf16(to_bf16(weight)) if paired else weight
            total.set(total + weight)
        if paired:
            self.pair(scores, columns, self.buffer("tile of pairs", attend, row))
        state[0, 0], state[1, 0] = maximum, state[1, 0].fma(decay, total)
        sums = self.buffer("whole", attend, row)
        for column in code.range(0, self.widths[attend]):
            sums[column, 0] = sums[column, 0] * decay
