"""The mistakes that are easiest to make in a device for ggml, each planted in one that is otherwise right."""

import numpy as np
import torch

from twinyoke.ggml.devices.on_torch import OnTorch
from twinyoke.ggml.devices.tile import Tile


def _flat(array):
    """The memory under an array, from its first element on, as if it were contiguous."""
    return np.lib.stride_tricks.as_strided(array, (array.size,), (array.itemsize,))


class TransposesAgain(Tile):
    """A transposed view has been made in the device's memory. The host's strides then transpose it again."""

    def download(self, value, into):
        is_transposed = into.shape[3] > 1 and into.strides[3] > into.itemsize
        super().download(value, _flat(into).reshape(into.shape) if is_transposed else into)


class UploadsAsContiguous(Tile):
    def upload(self, array, tensor):
        return super().upload(_flat(array).reshape(array.shape), tensor)


class SumsItsPadding(Tile):
    def __init__(self, op):
        super().__init__()
        self._op = op

    def run(self, op, inputs):
        if op.name != self._op:
            return super().run(op, inputs)
        padded = [
            value and self._tiled(value.padded(), tensor)
            for value, tensor in zip(inputs, op.inputs, strict=True)
        ]
        result = super().run(op, padded).logical()
        return self._tiled(result[:, :, : op.output.shape[2], : op.output.shape[3]], op.output)


class WritesToTheHost(OnTorch):
    """Uploads keep the host's memory, and the norm works in place."""

    def __init__(self):
        super().__init__("cpu")

    def upload(self, array, tensor):
        return torch.from_numpy(array)

    def run(self, op, inputs):
        result = super().run(op, inputs)
        if op.name == "RMS_NORM":
            inputs[0].copy_(result)
        return result


class SharesItsResults(OnTorch):
    """Every product of a shape lands in one buffer. Each is right when it is made."""

    def __init__(self):
        super().__init__("cpu")
        self._buffers = {}

    def run(self, op, inputs):
        result = super().run(op, inputs)
        return (
            self._buffers.setdefault(result.shape, result).copy_(result) if op.name == "MUL_MAT" else result
        )


class NegatesWholeTiles(Tile):
    def refuses(self, op):
        return op.name == "MUL_MAT" and op.output.shape[2] % 32 > 0

    def run(self, op, inputs):
        result = super().run(op, inputs)
        return self._tiled(-result.logical(), op.output) if op.name == "MUL_MAT" else result


class DownloadsNothing(Tile):
    def download(self, value, into):
        into[...] = 1


class Raises(Tile):
    def __init__(self, method, after=0):
        super().__init__()
        working, calls = getattr(self, method), iter(range(after))

        def failing(*arguments):
            if next(calls, None) is None:
                raise RuntimeError("the fan has stopped")
            return working(*arguments)

        setattr(self, method, failing)
