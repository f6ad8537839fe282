import functools
import os

import pytest
from random_gguf import Shape, write_random
from with_llama import quantized


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a small model of random weights, once."""

    @functools.cache
    def make(family="llama", kind="f16", **changes):
        path = write_random(tmp_path_factory.mktemp("gguf") / f"{family}.gguf", Shape(family, **changes))
        return path if kind == "f16" else quantized(path, kind)

    return make


def pytest_runtest_setup(item):
    if item.get_closest_marker("llama") and not os.environ.get("TWINYOKE_LLAMA"):
        pytest.skip("`make test-llama` runs this")
