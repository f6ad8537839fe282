import pytest

from twinyoke.ggml.offload import Rates, Read, Step, pass_seconds, pays
from twinyoke.planning import load_machine
from twinyoke.planning.cost import transfer_seconds

RATES = Rates(format=1, ours={1: 1e10, 64: 2e11}, ggml={1: 5e10, 64: 6e10}, call=2e-5)


@pytest.mark.parametrize(
    ("weights", "tokens", "is_taken"), [(1e6, 512, True), (1e6, 1, False), (1e3, 512, False)]
)
def test_only_large_products_of_many_tokens_pay(weights, tokens, is_taken):
    assert pays(*RATES.seconds(2 * weights * tokens, tokens, 2, weights / 2e10)) == is_taken


def test_a_tensor_crosses_once_however_many_read_it():
    link, read = load_machine("wormhole-n300").accelerators[0].link, Read(0, "x", 1 << 20)
    steps = [Step(4.0, 1.0, ()), Step(5.0, 2.0, (read,)), Step(6.0, 3.0, (read,))]
    assert pass_seconds(steps, {1, 2}, link) == pytest.approx(9 + transfer_seconds(link, 1 << 20), abs=1e-12)
    assert pass_seconds(steps, {0, 1, 2}, link) == 6
