"""Write a fused operator as the text of one Triton kernel. No string from the user goes into it.

A program takes a block of rows through every sweep. Values that are one column wide stay in registers. What
depends on a product and is needed by a later sweep goes to the program's own scratch in device memory;
anything else is computed again.

In the text, op i is `v{i}`, its width `w{i}` and its scratch `m{i}`. Tensor t is `t{t}`, its strides are
`s{t}_*`, and `p{t}` points to its matrix at the task's batch index.
"""

import contextlib
from collections.abc import Collection, Iterator

from twinyoke.kernels.operator import FLOATS, PRODUCTS, REDUCTIONS, TENSORS, Operator, Sweep

_FORMULAS = {
    "where": "tl.where({0}, {1}, {2})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "tl.div_rn({0}, {1})",
    "abs": "tl.abs({0})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "~{0}",
    "bitwise_left_shift": "{0} << {1}",
    "bitwise_right_shift": "{0} >> {1}",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "round": "rounded({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "exp": "tl.exp({0})",
    "expm1": "expm1({0})",
    "log": "tl.log({0})",
    "log1p": "log1p({0})",
    "tanh": "tanh({0})",
    "sigmoid": "tl.sigmoid({0})",
    "erf": "tl.erf({0})",
}


def in_scratch(operator: Operator) -> list[int]:
    """The ops that have a [rows of a tile, width] float32 buffer, in order."""
    lefts = {i for sweep in operator.sweeps for i in sweep.lefts}
    costly = {i for i in lefts if operator.named(PRODUCTS, operator.needed([i]))}
    return sorted(costly.union(operator.named(["attend"]), *(sweep.keeps for sweep in operator.sweeps)))


def with_widths(operator: Operator) -> list[int]:
    """The ops whose widths the kernel takes, in order."""
    products = operator.named(PRODUCTS)
    lefts = [operator.ops[i].args[0] for i in products]
    return sorted({*products, *lefts, *in_scratch(operator), *(sweep.along for sweep in operator.sweeps)})


def source_of(operator: Operator, batch_dimensions: int) -> str:
    """`fused(scratch, *tensors, *numbers, rows, tasks, parts, *batch, *widths, *strides, tile)`"""
    return _Writer(operator, batch_dimensions).text()


def _type(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else f"tl.{dtype}"


class _Writer:
    def __init__(self, operator: Operator, batch_dimensions: int) -> None:
        self.operator, self.ops, self.batch = operator, operator.ops, range(batch_dimensions)
        self.first_output = len({op.value for op in self.ops if op.name in TENSORS})
        self.tensors = range(self.first_output + len(operator.outputs))
        self.scratch = in_scratch(operator)
        self.lines: list[str] = []
        self.indent = self.scopes = 0

    def emit(self, *lines: str) -> None:
        self.lines += ["    " * self.indent + line for line in lines]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(header)
        self.indent += 1
        yield
        self.indent -= 1

    def text(self) -> str:
        numbers = sorted((op.value, op.dtype) for op in self.ops if op.name == "number")
        parameters = [
            "scratch",
            *(f"t{t}" for t in self.tensors),
            *(f"n{n}: tl.int64" if dtype == "int64" else f"n{n}" for n, dtype in numbers),
            "rows: tl.int64",
            *(f"{name}: int" for name in ("tasks", "parts", *(f"b{d}" for d in self.batch))),
            *(f"w{i}" for i in with_widths(self.operator)),
            *(f"s{t}_{d}" for t in self.tensors for d in (*self.batch, "row", "column")),
            "tile",
        ]
        with self.block(f"def fused({', '.join(parameters)}):"):
            self.emit("lines = tl.arange(0, tile.rows)[:, None].to(tl.int64)")
            start = f"scratch + tl.program_id(0).to(tl.int64) * ({' + '.join(f'w{i}' for i in self.scratch)})"
            for number, i in enumerate(self.scratch):
                before = "".join(f" + w{earlier} * tile.rows" for earlier in self.scratch[:number])
                self.emit(f"m{i} = {start} * tile.rows{before} + lines * w{i}")
            with self.block("for number in range(tl.program_id(0), tasks, tl.num_programs(0)):"):
                self.start()
                for sweep in self.operator.sweeps:
                    self.sweep(sweep)
                if self.scratch:
                    self.emit("tl.debug_barrier()")
        return "\n".join(self.lines) + "\n"

    def start(self) -> None:
        self.emit(
            "task = tl.full([], 0, tl.int32) + number",
            "blocks = (rows + tile.rows - 1) // tile.rows",
            "row = (task // parts % blocks).to(tl.int64) * tile.rows + lines",
            "live = row < rows",
            "batch_index = (task // parts // blocks).to(tl.int64)",
        )
        for d in reversed(self.batch):
            self.emit(f"i{d} = batch_index % b{d}", f"batch_index = batch_index // b{d}")
        for t in self.tensors:
            self.emit(f"p{t} = t{t}" + "".join(f" + i{d} * s{t}_{d}" for d in self.batch))

    def formula(self, i: int, args: list[str]) -> str:
        op = self.ops[i]
        if op.name == "cast":
            has_half = {op.dtype, self.ops[op.args[0]].dtype} & {"bfloat16", "float16"}
            value = f"{args[0]}.to(tl.float32)" if has_half else args[0]
            return f"{value} != 0" if op.dtype == "bool" else f"{value}.to({_type(op.dtype)})"
        if op.name == "neg":  # Triton negates as 0 - x, which never gives -0.0.
            return f"{args[0]} * -1.0" if op.dtype in FLOATS else f"-{args[0]}"
        if (op.name, op.dtype) == ("bitwise_not", "uint8"):  # The interpreter cannot invert it.
            return f"{args[0]} ^ 255"
        return _FORMULAS[op.name].format(*args)

    def load(self, i: int, column: str, inside: str, row: str, live: str) -> str:
        op = self.ops[i]
        if op.name not in TENSORS:
            value = f"n{op.value}" if op.name == "number" else f'float("{op.value!r}")'
            return f"tl.full([1, 1], {value}, {_type(op.dtype)})"
        places = [] if op.name == "shared" else [(f"{row} * s{op.value}_row", live)]
        if op.wide:
            places.append((f"{column} * s{op.value}_column", inside))
        address = " + ".join([f"p{op.value}", *(offset for offset, _ in places)])
        if not places:
            loaded = f"tl.load({address} + tl.zeros([1, 1], tl.int32))"
        else:
            loaded = f"tl.load({address}, {' & '.join(mask for _, mask in places)}, 0)"
        return f"{loaded} != 0" if op.dtype == "bool" else loaded

    def evaluate(
        self, roots: Collection[int], loads: Collection[int], at: str, row: str = "row", live: str = "live"
    ) -> dict[int, str]:
        """Emit `roots` at the columns named `at`, masked by `in_{at}`. Returns the variable of each op."""
        self.scopes += 1
        names = {}
        for i in self.operator.needed(roots, loads):
            op, names[i] = self.ops[i], f"v{i}_{self.scopes}"
            if i in loads:
                self.emit(f"{names[i]} = tl.load(m{i} + {at}, in_{at}, 0).to({_type(op.dtype)})")
            elif op.name in (*PRODUCTS, *REDUCTIONS):
                names[i] = f"v{i}"
            elif op.args:
                self.emit(f"{names[i]} = {self.formula(i, [names[arg] for arg in op.args])}")
            else:
                self.emit(f"{names[i]} = {self.load(i, at, f'in_{at}', row, live)}")
        return names

    def indices(self, name: str, first: str, stop: str, count: str, axis: str) -> None:
        places = "[None, :]" if axis == "across" else "[:, None]"
        self.emit(f"{name} = (tl.arange(0, tile.{count}) + {first}){places}", f"in_{name} = {name} < {stop}")
        self.emit(f"{name} = {name}.to(tl.int64)")

    def factor(self, i: int, loads: Collection[int], at: str, row: str = "row", live: str = "live") -> str:
        """Emit one factor of a product, with zeros past its depth."""
        name, op = self.evaluate([i], loads, at, row, live)[i], self.ops[i]
        if op.wide and (i in loads or op.name in ("input", "weight")):
            return name
        return f"tl.where({live} & in_{at}, {name}, 0.0).to({_type(op.dtype)})"

    def multiply(self, i: int) -> None:
        left, right = self.ops[i].args
        self.emit(f"v{i} = tl.zeros([tile.rows, tile.columns], tl.float32)")
        with self.block(f"for done in range(0, w{left}, tile.depth):"):
            self.indices("k", "done", f"w{left}", "depth", "across")
            self.indices("down", "done", f"w{left}", "depth", "down")
            a = self.factor(left, {left}.intersection(self.scratch), "k")
            b = self.factor(right, (), "down", "column", "in_column")
            self.emit(f"v{i} = product({a}, {b}, v{i})")

    def sweep(self, sweep: Sweep) -> None:
        kept = sorted({*sweep.keeps, *sweep.lefts}.intersection(self.scratch))
        if not (kept or sweep.folds or sweep.stores):
            return
        attends = self.operator.named(["attend"], sweep.folds)
        self.start_folds(sweep)
        if attends:
            # A result wider than `tile.value_columns` is made in several rounds.
            widest = f"w{attends[0]}"
            for i in attends[1:]:
                widest = f"tl.maximum({widest}, w{i})"
            with self.block(f"for first_value in range(0, {widest}, tile.value_columns):"):
                self.start_folds(sweep)
                self.columns(sweep, kept)
                for i in attends:
                    self.indices("value", "first_value", f"w{i}", "value_columns", "across")
                    self.emit(f"tl.store(m{i} + value, sums{i} / total{i}, in_value)")
        else:
            self.columns(sweep, kept)
        if kept or attends:
            self.emit("tl.debug_barrier()")

    def start_folds(self, sweep: Sweep) -> None:
        for i in sweep.folds:
            self.emit(
                f"v{i} = tl.full([tile.rows, 1], {'0' if self.ops[i].name == 'sum' else '-INF'}, tl.float32)"
            )
            if self.ops[i].name == "attend":
                self.emit(f"total{i} = tl.zeros([tile.rows, 1], tl.float32)")
                self.emit(f"sums{i} = tl.zeros([tile.rows, tile.value_columns], tl.float32)")

    def columns(self, sweep: Sweep, kept: list[int]) -> None:
        width = f"w{sweep.along}"
        first = "task % parts * tile.columns" if sweep.divides else "0"
        step = "parts * tile.columns" if sweep.divides else "tile.columns"
        with self.block(f"for left in range({first}, {width}, {step}):"):
            self.indices("column", "left", width, "columns", "across")
            for i in self.operator.named(["product"], sorted(set(sweep.ops) - set(sweep.loads))):
                self.multiply(i)
            outputs = {self.first_output + place: self.operator.outputs[place] for place in sweep.stores}
            folded = [self.ops[i].args[0] for i in sweep.folds]
            names = self.evaluate([*kept, *outputs.values(), *folded], sweep.loads, "column")
            for i in kept:
                self.emit(f"tl.store(m{i} + column, {names[i]}.to(tl.float32), in_column)")
            for t, i in outputs.items():
                address = f"p{t} + row * s{t}_row + column * s{t}_column"
                self.emit(f"tl.store({address}, {names[i]}, live & in_column)")
            for i, source in zip(sweep.folds, folded, strict=True):
                self.fold(i, names[source], width)

    def fold(self, i: int, value: str, width: str) -> None:
        name = self.ops[i].name
        self.emit(f"x{i} = tl.where((lines >= 0) & in_column, {value}, {'0.0' if name == 'sum' else '-INF'})")
        if name == "sum":
            self.emit(f"v{i} += tl.sum(x{i}, 1, keep_dims=True)")
        elif name == "amax":
            self.emit(f"v{i} = maximum(v{i}, row_maximum(x{i}))")
        else:
            self.emit(
                f"top = tl.maximum(v{i}, tl.max(x{i}, 1, keep_dims=True))",
                "shift = tl.where(top == -INF, 0.0, top)",
                f"decay = tl.exp(v{i} - shift)",
                f"x{i} = tl.exp(x{i} - shift)",
                f"v{i} = top",
                f"total{i} = total{i} * decay + tl.sum(x{i}, 1, keep_dims=True)",
            )
            self.indices("key", "left", width, "columns", "down")
            self.indices("v_column", "first_value", f"w{i}", "value_columns", "across")
            right = self.factor(self.ops[i].args[1], (), "key", "v_column", "in_v_column")
            self.emit(f"sums{i} = product(x{i}, {right}, sums{i} * decay)")
