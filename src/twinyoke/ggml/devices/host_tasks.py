"""What the ops of the device `host` share."""

from twinyoke.kernels.cpu.codegen.code import round_up
from twinyoke.kernels.cpu.codegen.rows import DType

FLOATS: dict[str, DType] = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_TASKS_PER_THREAD = 3


def token_span(tokens: int, tile: int, most: int, pieces: int, count: int) -> int:
    """Tokens in a task. Each task repacks its operand, so they are cut only to give every thread work."""
    wanted = -(-_TASKS_PER_THREAD * count // pieces) if count > 1 else 1
    spans = max(-(-tokens // most), min(wanted, tokens // 64))
    return int(round_up(-(-tokens // spans), tile))
