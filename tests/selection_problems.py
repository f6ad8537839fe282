"""Random choices of what to offload, and their answer by trying every set."""

from collections import Counter

from twinyoke.analysis.offload.selection import Candidate, Problem, Transfer


def random_problem(rng, count):
    """Candidates overlap, gains differ by orders of magnitude, and the memory holds only some of them."""
    pieces = range(max(1, 2 * count // 3))
    spans = [(piece, piece + 1) for piece in pieces]
    while len(spans) < count:
        start = rng.choice(pieces)
        spans.append((start, min(len(pieces), start + rng.randint(2, 5))))
    changes = [rng.uniform(-1, 0.3) * 10 ** rng.uniform(-1, 1) for _ in pieces]
    candidates = [
        Candidate(frozenset(range(*span)), sum(changes[span[0] : span[1]]) + rng.uniform(-0.2, 0.2))
        for span in spans
    ]

    def some(choices):
        return frozenset(rng.choices(choices, k=rng.randint(1, 3)))

    ends = [-1, *pieces]
    transfers = [Transfer(rng.choice(ends), some(ends), rng.expovariate(2)) for _ in range(2 * len(pieces))]
    shares = Counter({some(pieces): rng.randint(1, 10**9) for _ in range(2 * len(pieces))})
    return Problem(candidates, transfers, shares, shares.total() * rng.uniform(0.2, 1.2))


def brute_force(problem):
    sets = [([], set())]
    for number, (pieces, _) in enumerate(problem.candidates):
        sets += [([*chosen, number], held | pieces) for chosen, held in sets if not held & pieces]

    def change(chosen, held):
        sides = [({transfer.writer, *transfer.readers}, transfer.seconds) for transfer in problem.transfers]
        moving = sum(seconds for ends, seconds in sides if ends & held and ends - held)
        return moving + sum(problem.candidates[number].change for number in chosen)

    return min(
        change(chosen, held)
        for chosen, held in sets
        if sum(size for users, size in problem.shared_bytes.items() if users & held) <= problem.memory
    )
