"""A device for llama.cpp in one file. Its "memory" is NumPy arrays; put your hardware's calls in their place.

    twinyoke ggml report model.gguf --device examples/ggml_numpy_device.py    # what to add next
    twinyoke ggml diff model.gguf --device examples/ggml_numpy_device.py      # whether it is right
    twinyoke ggml run model.gguf --device examples/ggml_numpy_device.py --prompt "Once upon a time"

Whatever it does not take runs on ggml's CPU. docs/llama-cpp/devices.md has each op's inputs and options.
"""

import numpy as np

from twinyoke.ggml import Device


def swiglu(gate, up, swapped):
    return gate * 0.5 * (1 + np.tanh(gate / 2)) * up


KERNELS = {
    "MUL_MAT": lambda weights, x, hint: x @ weights.swapaxes(2, 3),
    "ADD": np.add,
    "MUL": np.multiply,
    "RMS_NORM": lambda x, eps: x / np.sqrt(np.mean(x * x, axis=3, keepdims=True) + eps),
    "SWIGLU": swiglu,
}


class NumPyDevice(Device):
    name = "numpy"
    ops = KERNELS.keys()

    def refuses(self, op):
        """Shapes have four dimensions, outermost first."""
        if op.name == "SWIGLU" and op.inputs[1] is None:
            return "its gate and its values are halves of one tensor"
        # ggml can repeat an extent of 2 to match one of 6. NumPy repeats only extents of 1.
        axes = 2 if op.name == "MUL_MAT" else 4
        for tensor in filter(None, op.inputs):
            if any(
                size not in (1, full)
                for size, full in zip(tensor.shape, op.output.shape[:axes], strict=False)
            ):
                return "it broadcasts as NumPy cannot"
        return None

    def upload(self, array, tensor):
        """`array` may be strided, and the host goes on using it. Quantized weights arrive as floats."""
        return np.array(array, np.float32 if array.dtype.kind == "f" else None, order="C")

    def download(self, value, into):
        into[...] = value

    def run(self, op, inputs):
        return KERNELS[op.name](*inputs, **op.options)
