"""A machine as data. docs/planning/machines.md describes each field."""

from typing import Annotated, Final, Literal, Self, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

FORMAT: Final = 5
"""Format 2 added "sdpa"; 3 `buffer_bytes`, "fused", "eager" and SVD_CLASSES; 4 `network` and LOOP_CLASSES;
5 `hardware`."""

DType: TypeAlias = Literal["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
OpClass: TypeAlias = Literal[
    "matmul", "triangular", "factor", "lapack_factor", "lapack_solve", "linear", "chunked",
    "elementwise", "copy", "softmax", "sdpa", "outer", "fused", "eager",
    "loop_arithmetic", "loop_chain", "loop_divide", "loop_function", "loop_stream", "loop_stride",
    "loop_conflict",
    "reflect", "diamond", "merge", "panel", "chase", "secular", "leaf", "dqds",
    "lapack_svd", "lapack_svdvals", "lapack_qr",
]  # fmt: skip
LOOP_CLASSES: tuple[OpClass, ...] = tuple(op for op in get_args(OpClass) if op.startswith("loop_"))
SVD_CLASSES: tuple[OpClass, ...] = get_args(OpClass)[get_args(OpClass).index("reflect") :]

Positive: TypeAlias = Annotated[float, Field(gt=0, strict=True)]
Seconds: TypeAlias = Annotated[float, Field(ge=0, strict=True)]
Count: TypeAlias = Annotated[int, Field(ge=1, le=4096, strict=True)]
Rate: TypeAlias = Annotated[
    Annotated[Positive, Tag("")]
    | Annotated[dict[Annotated[int, Field(gt=0)], Positive], Field(min_length=1), Tag("[by size]")],
    Discriminator(lambda value: "[by size]" if isinstance(value, dict) else ""),
]
"""Operations a second with every unit of the engine busy: one figure, or one for each of several sizes."""


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Engine(_Record):
    name: str
    kind: Literal["matrix", "vector"]
    units: Count = 1
    launch: Seconds = 0.0
    buffer_bytes: Positive | None = None
    rates: dict[OpClass, Annotated[dict[DType, Rate], Field(min_length=1)]] = Field(min_length=1)


class Processor(_Record):
    name: str
    hardware: str | None = None
    memory_bytes: Positive
    memory_bandwidth: Positive
    shared_cores: bool = False
    engines: tuple[Engine, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_engines(self) -> Self:
        if len({engine.name for engine in self.engines}) < len(self.engines):
            raise ValueError("two engines have the same name")
        if self.shared_cores and len({engine.units for engine in self.engines}) > 1:
            raise ValueError("engines with shared_cores must have the same number of units")
        return self

    def lane(self, engine: Engine) -> str:
        """What a task on this engine occupies. Engines that share cores queue for the same ones."""
        return self.name if self.shared_cores else f"{self.name} {engine.name}"

    @property
    def units(self) -> int:
        """How many matrix products run at once."""
        return max((engine.units for engine in self.engines if engine.kind == "matrix"), default=1)


class Host(Processor):
    startup: Seconds = 0.0
    dispatch: Seconds = 0.0

    def with_units(self, units: int) -> Self:
        """The same cores, but `units` of them."""

        def scaled(op: OpClass, rate: Rate, old: int) -> Rate:
            if not isinstance(rate, dict):
                return rate * units / old
            if not op.startswith("lapack"):
                return {size: value * units / old for size, value in rate.items()}
            # One threaded call follows Amdahl's law; it is assumed to be half serial at size 500.
            return {size: value * (500 + size / old) / (500 + size / units) for size, value in rate.items()}

        def resized(engine: Engine) -> Engine:
            rates = {
                op: {dtype: scaled(op, rate, engine.units) for dtype, rate in by_dtype.items()}
                for op, by_dtype in engine.rates.items()
            }
            return engine.model_copy(update={"units": units, "rates": rates})

        if units == self.units:
            return self
        bandwidth = self.memory_bandwidth * max(1.0, units / self.units)
        engines = tuple(map(resized, self.engines))
        return self.model_copy(update={"engines": engines, "memory_bandwidth": bandwidth})


class Link(_Record):
    bandwidth: Positive
    latency: Seconds
    streams: Count = 1


class Accelerator(Processor):
    link: Link

    def __hash__(self) -> int:
        return hash(self.name)


class Machine(_Record):
    format: Literal[1, 2, 3, 4, 5]
    name: str
    source: str = ""
    host: Host | None = None
    accelerators: tuple[Accelerator, ...] = Field(default=(), max_length=64)
    network: Link | None = None

    @model_validator(mode="after")
    def _check_processors(self) -> Self:
        if not self.processors:
            raise ValueError("a machine needs a host or accelerators")
        if len({processor.name for processor in self.processors}) < len(self.processors):
            raise ValueError("two processors have the same name")
        return self

    @property
    def processors(self) -> tuple[Processor, ...]:
        return (*self.accelerators, *([self.host] if self.host else []))

    def __hash__(self) -> int:
        return hash(self.name)
