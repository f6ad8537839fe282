"""Counts and footprints, against builds that really run."""

import random
import re
from pathlib import Path

import instrumented
import pytest

from twinyoke.analysis import analyze, api

KERNELS = Path(__file__).with_name("kernels.c")
EXAMPLES = Path(__file__).parents[2] / "examples"
ARRAYS = {
    name: re.findall(r"double \*?(\w+)", parameters)
    for name, parameters in re.findall(r"void (\w+)\((.*)\)", KERNELS.read_text())
}
KINDS = {
    "matmul": ["gemm", "two_mm", "syrk", "trmm", "covariance", "tiled_gemm"],
    "triangular": ["trsm"],
    "factor": ["cholesky", "lu", "gram_schmidt"],
    "vector": ["jacobi_2d", "seidel_2d", "atax", "softmax"],
}


def footprints(result, names):
    found = {array.array: (array.bytes_read, array.bytes_written) for array in result.arrays}
    return [found.get(name, (0, 0)) for name in names]


@pytest.fixture(scope="module")
def run_kernel(tmp_path_factory):
    return instrumented.build(KERNELS, tmp_path_factory.mktemp("kernels"))


@pytest.mark.parametrize("n", [1, 37, 64])
@pytest.mark.parametrize("name", ARRAYS)
def test_a_kernel_is_counted_exactly(name, n, run_kernel):
    result = analyze(KERNELS, entry=name, values={"n": n})
    assert (result.total.flops, footprints(result, ARRAYS[name])) == run_kernel(name, n, len(ARRAYS[name]))
    assert result.exact and not result.unknowns


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, names in KINDS.items() for name in names])
def test_a_kernel_is_known_for_what_it_is_at_any_size(kind, name):
    result = analyze(KERNELS, entry=name, values={"n": 40_000})
    assert result.tasks[0].kind == kind and result.exact
    call = {"cholesky": "cholesky(a, lower=True)", "trsm": "solve_triangular(a, b, lower=True)"}.get(name)
    expected = [f"twinyoke.linalg.{call}"] if call else []
    assert [task.call for task in result.tasks if task.call] == expected


def test_huge_counts_are_whole_numbers():
    n = 2_000_000_000
    result = analyze(KERNELS, entry="cholesky", values={"n": n})
    assert result.total.operations == {
        "float64": {
            "add": (n**3 - n) // 6,
            "multiply": (n**3 - n) // 6,
            "divide": n * (n - 1) // 2,
            "sqrt": n,
        }
    }
    assert result.total.bytes_written == 4 * n * (n + 1)
    triangle = n * (n - 1) // 2
    assert [(loop.runs, loop.passes) for loop in result.loops] == [
        (1, n), (n, triangle), (triangle, triangle * (n - 2) // 3), (n, triangle),
    ]  # fmt: skip


@pytest.mark.parametrize("name", ["cholesky_recursive.c", "cholesky_blocked.c"])
def test_an_example_is_counted_exactly_at_each_refinement(name, tmp_path):
    (source := tmp_path / name).write_text(
        "#define LEAF 5\n#define BLOCK 16\n" + (EXAMPLES / name).read_text()
    )
    run = instrumented.build(source, tmp_path)
    for n, refinement in ((3, None), (64, 1), (101, 2), (101, 8)):
        result = analyze(source, values={"n": n}, refinement=refinement)
        assert (result.total.flops, footprints(result, "A")) == run("cholesky", n, 1)
        holders = {task.within for task in result.tasks}
        assert sum(task.total.flops for task in result.tasks if task.id not in holders) == result.total.flops


def random_function(name, rng):
    """Loops of any direction and step, with triangular bounds, tests, and early exits."""

    def block(counters):
        lines = []
        for _ in range(rng.randint(1, 2)):
            any_of = [*counters, "0"]
            if len(counters) < 3 and (not counters or rng.random() < 0.65):
                counter, step = "ijk"[len(counters)], rng.choice([1, 1, 1, 2, 3])
                low = rng.choice([*any_of, "1"])
                high = rng.choice(["n", "n", "n / 2", *counters, f"({low} + 4 < n ? {low} + 4 : n)"])
                head = rng.choice(
                    [
                        f"for (int {counter} = {low}; {counter} < {high}; {counter} += {step})",
                        f"for (long {counter} = {high} - 1; {counter} >= {low}; {counter} -= {step})",
                    ]
                )
                lines.append(f"{head} {{\n{block([*counters, counter])}\n}}")
                continue
            a, b, c = (
                f"{rng.choice('ABC')}[{rng.choice(any_of)} * n + {rng.choice(any_of)} + {rng.randint(0, 1)}]"
                for _ in range(3)
            )
            test = rng.choice([f"{rng.choice(counters)} % 2", f"{counters[-1]} > {rng.choice(any_of)} + 3"])
            before = rng.choice(
                ["", "", f"if ({test}) ", f"if ({test}) continue;\n", f"if ({test}) break;\n"]
            )
            lines.append(f"{before}{a} {rng.choice(['=', '+=', '-='])} {b} {rng.choice('+*/')} {c};")
        return "\n".join(lines)

    return f"void {name}(int n, double *A, double *B, double *C) {{\n{block([])}\n}}\n"


def test_random_nests_are_counted_exactly(tmp_path):
    rng = random.Random(0)
    names = [f"f{number}" for number in range(25)]
    (source := tmp_path / "random.c").write_text("".join(random_function(name, rng) for name in names))
    run = instrumented.build(source, tmp_path)
    for name in names:
        result = analyze(source, entry=name, values={"n": (n := rng.randint(5, 60))})
        flops, used = run(name, n, 3)
        assert result.total.flops == flops and not result.unknowns, name
        assert footprints(result, "ABC") == used, name


def test_intricate_subscripts_give_exact_operations_and_the_most_bytes(monkeypatch):
    exact = analyze(KERNELS, entry="cholesky", values={"n": 50})
    program = api.ProgramFacts

    def only_coarse(*arguments, coarse):
        if not coarse:
            raise api.TooIntricate
        return program(*arguments, coarse)

    monkeypatch.setattr(api, "ProgramFacts", only_coarse)
    result = analyze(KERNELS, entry="cholesky", values={"n": 50})
    assert result.total.flops == exact.total.flops and result.total.bytes_read == 8 * 50 * 50
    assert not result.exact and "too intricate" in result.notes[-1]
