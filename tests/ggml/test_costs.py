"""The backend's prices, with made-up rates and no llama.cpp."""

import pytest

from twinyoke.ggml.calibration import kernel_profile
from twinyoke.ggml.costs import NodeCost, Read, kernel_seconds, op_seconds, pass_seconds, pays
from twinyoke.ggml.devices.device import Op, Tensor
from twinyoke.planning import load_machine
from twinyoke.planning.cost import transfer_seconds

THEIRS, OURS, CALL = {1: 5e10, 64: 6e10}, {1: 1e10, 64: 2e11}, 2e-5


def matrix(name, rows, columns):
    return Tensor(name, "f32", (1, 1, rows, columns), (0, 0, 4 * columns, 4), 1, 4, 0, "CPU", None)


def product(side, tokens):
    return Op("MUL_MAT", (matrix("w", side, side), matrix("x", tokens, side)), matrix("y", tokens, side), {})


@pytest.mark.parametrize(
    ("side", "tokens", "is_taken"), [(1000, 512, True), (1000, 1, False), (32, 512, False)]
)
def test_only_large_products_of_many_tokens_pay(side, tokens, is_taken):
    profile = kernel_profile("f32", THEIRS, OURS, CALL)
    assert pays(*kernel_seconds(profile, product(side, tokens), 2)) == is_taken


@pytest.mark.parametrize("tokens", [1, 64])
def test_ggml_computes_while_the_weights_arrive_and_we_wait_for_them(tokens):
    fetching, share = 4e6 / load_machine().host.memory_bandwidth, 2e6 * tokens / 4
    expected = max(share / THEIRS[tokens], fetching), share / OURS[tokens] + fetching + 2 * CALL
    profile = kernel_profile("f32", THEIRS, OURS, CALL)
    assert kernel_seconds(profile, product(1000, tokens), 4) == pytest.approx(expected)


def test_a_product_takes_every_unit_and_other_ops_only_move_bytes():
    card = load_machine("gaudi1").accelerators[0]
    assert op_seconds(card, product(1000, 512)) == pytest.approx(5e-6 + 2e6 * 512 / 1.337e13)
    vector_only = card.model_copy(update={"engines": card.engines[1:]})
    assert op_seconds(vector_only, product(1000, 512)) == pytest.approx(5e-6 + 2e6 * 512 / 2.31e12)
    lookup = Op("GET_ROWS", (matrix("table", 50_000, 1000), matrix("ids", 1, 8)), matrix("y", 8, 1000), {})
    assert op_seconds(card, lookup) == pytest.approx(5e-6 + 2 * 32_000 / 1e12)


def test_a_tensor_crosses_once_however_many_read_it():
    link, read = load_machine("wormhole-n300").accelerators[0].link, Read(0, "x", 1 << 20)
    nodes = [NodeCost(4.0, 1.0, ()), NodeCost(5.0, 2.0, (read,)), NodeCost(6.0, 3.0, (read,))]
    assert pass_seconds(nodes, {1, 2}, link) == pytest.approx(9 + transfer_seconds(link, 1 << 20), abs=1e-12)
    assert pass_seconds(nodes, {0, 1, 2}, link) == 6
