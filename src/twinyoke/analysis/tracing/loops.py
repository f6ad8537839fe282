"""Follow a loop once with a symbolic counter. If that is not affine and the loop is short, unroll it."""

from collections.abc import Sequence

import islpy as isl

from ..llvm.control import LoopRegion
from ..polytopes import affine
from .frame import Edge, Frame
from .inductions import inductions, is_stateful
from .memory import overlap
from .tree import Node, Update, walk
from .values import Carried, Guard, Opaque, Real, Value, at_pass, merged, opaque

MAX_PASSES = 64


def run_loop(frame: Frame, loop: LoopRegion, entries: list[Edge], guard: Guard) -> list[Edge]:
    recorder, memory = frame.recorder, frame.recorder.memory
    recorder.guard, recorder.line = guard, loop.lines[0]
    recorder.report_branches()
    first, mark = frame.phi_values(loop.header, entries), len(memory.journal)
    counter = f"c{len(recorder.counters)}"
    recorder.nonaffine.discard(counter)
    node, exits = _symbolic(frame, loop, first, guard, counter)
    beyond = affine.less(MAX_PASSES, affine.symbol(counter))
    if counter in recorder.nonaffine and node.passes.is_disjoint(beyond):
        memory.undo(mark)
        if not (unrolled := _unrolled(frame, loop, first, guard)):
            memory.undo(mark)
        node, exits = unrolled or _symbolic(frame, loop, first, guard, counter)
    recorder.nonaffine.discard(counter)
    recorder.node.items.append(node)
    if len(exits) == 1:
        return [exits[0]._replace(guard=guard, decider=None)]
    shared = guard._replace(share=guard.share / max(1, len(exits)))
    return [Edge(edge.source, edge.target, shared._replace(domain=edge.guard.domain)) for edge in exits]


def _new_node(frame: Frame, loop: LoopRegion) -> Node:
    node = frame.recorder.new_node("loop", "loop")
    node.lines = loop.lines
    return node


def _symbolic(
    frame: Frame, loop: LoopRegion, first: dict[str, Value], guard: Guard, counter: str
) -> tuple[Node, list[Edge]]:
    recorder, memory, number = frame.recorder, frame.recorder.memory, affine.symbol(counter)
    in_body, arrays, carries = guard.only(affine.less(-1, number)), len(recorder.inputs.arrays), False
    while True:
        mark, reads_mark = len(memory.journal), len(memory.reads)
        values = inductions(frame, loop, first, guard, counter)
        frame.registers |= values
        recorder.scanned -= {Carried(counter, name) for name in values}
        with recorder.inside(_new_node(frame, loop)) as node, recorder.counting(counter):
            edges = frame.run(loop, in_body)
            if back := [edge for edge in edges if edge.target == loop.header]:
                _note_carried(frame, loop, counter, values, back)
        # If a pass reads an integer that an earlier pass stored, forget its value and follow the body again.
        written = memory.written(mark, arrays)
        before = [read for read in memory.reads[reads_mark:] if read.oldest < mark and read.value != Opaque()]
        stale = [cell for cell in written if any(overlap(cell, read.cell) for read in before)]
        memory.undo(mark)
        memory.forget(stale or written, guard)
        if not stale:
            break
        carries = True
    node.counter, node.carries = counter, node.carries or carries
    exits = [edge for edge in edges if edge.target != loop.header]
    result = _close(frame, loop, node, exits, guard)
    latches = {edge.source for edge in back}
    whole = affine.union(edge.guard.domain for edge in edges if edge.source in latches)
    node.passes = node.passes.intersect(whole).coalesce()
    return node, result


def _note_carried(
    frame: Frame, loop: LoopRegion, counter: str, values: dict[str, Value], back: list[Edge]
) -> None:
    recorder, following = frame.recorder, frame.phi_values(loop.header, back)
    for phi in frame.phis(loop.header):
        value, carried = following[phi.name], Carried(counter, phi.name)
        if isinstance(value, Real):
            if path := value.sources.get(carried):
                terms = value.terms if path.is_sum else ()
                recorder.statement().updates.append(Update(path.latency, terms, counter))
            others = [source for source in value.carried if source.counter == counter and source != carried]
            is_scan = path is not None and (not path.is_sum or carried in recorder.scanned)
            is_running = (isinstance(v := following[s.register], Real) and s in v.sources for s in others)
            recorder.node.carries |= is_scan or any(is_running)
        elif isinstance(values[phi.name], Opaque):
            recorder.node.carries |= is_stateful(frame, loop, phi)


def _is_certain(edge: Edge, guard: Guard) -> bool:
    """Whether the counters alone decide that a loop entered under `guard` takes this exit."""
    return not edge.decider and edge.guard.branches <= guard.branches


def _close(frame: Frame, loop: LoopRegion, node: Node, exits: Sequence[Edge], guard: Guard) -> list[Edge]:
    """Find the pass in which the loop exits, and restrict its statements to the passes up to that one."""
    recorder, counter, number = frame.recorder, node.counter, affine.symbol(node.counter)
    certain = [edge for edge in exits if _is_certain(edge, guard)]
    uncertain = [edge for edge in exits if not _is_certain(edge, guard)]
    returning = [edge for edge in uncertain if edge.target in frame.control.returning]
    uncertain = returning if returning or certain else uncertain
    leaving = affine.union(edge.guard.domain for edge in certain)
    last = affine.values_of(leaving, counter).dim_min(0).coalesce()
    is_bounded = guard.domain.is_subset(last.domain().params())
    key = f"loop:{loop.lines[0]}"
    given = recorder.settings.whole(key) if uncertain or not is_bounded else None
    if given is None and (uncertain or not is_bounded):
        why = opaque(*(edge.decider or Opaque() for edge in uncertain))
        cause = "has no end" if not uncertain else "depends on data" if why.is_data else "is not affine"
        option = f"{why.variable}=N" if why.variable and not is_bounded else f"{key}=N"
        what = f"the count of a loop that {'may end early' if is_bounded and why.is_data else cause}"
        node.unknowns.append(recorder.unknown(what, option, "at its most" if is_bounded else "left out"))
        if not is_bounded:
            given = 0

    passes = guard.domain.intersect(affine.less(-1, number))
    early: list[Edge] = []
    if given is not None:
        last = last.subtract_domain(affine.less(given, last).union(affine.equal(given, last)))
        stopped = guard.domain.subtract(last.domain().params())
        if not stopped.is_empty():
            ended = uncertain[:1] or certain[:1]
            early = [edge._replace(guard=guard._replace(domain=stopped)) for edge in ended]
        passes = passes.intersect(affine.less(number, given))
        node.carries |= any(edge.source != loop.header for edge in uncertain)
    passes = passes.subtract(affine.less(last, number)).coalesce()
    _restrict(node, passes)
    node.passes = passes

    at_last, taken = affine.equal(number, last), []
    for edge in certain:
        domain = affine.project(edge.guard.domain.intersect(at_last), counter).coalesce()
        if not domain.is_empty():
            taken.append(edge._replace(guard=guard._replace(domain=domain)))
    final = None if uncertain or given is not None else affine.gist(affine.folded(last), guard.domain)
    for name in loop.results & frame.registers.keys():
        frame.registers[name] = at_pass(frame.registers[name], counter, final)
    return taken + early


def _restrict(node: Node, passes: isl.Set) -> None:
    """Intersect the body's domains with `passes`. Domains already inside it keep their simpler form."""
    done: dict[int, tuple[isl.Set, isl.Set]] = {}

    def restricted(domain: isl.Set) -> isl.Set:
        if id(domain) not in done:
            result = domain if domain.is_subset(passes) else domain.intersect(passes).coalesce()
            done[id(domain)] = domain, result  # Holding `domain` keeps its id from being reused.
        return done[id(domain)][1]

    for item in list(walk(node))[1:]:
        item.domain = restricted(item.domain)
        if isinstance(item, Node):
            item.passes = restricted(item.passes)


def _unrolled(
    frame: Frame, loop: LoopRegion, first: dict[str, Value], guard: Guard
) -> tuple[Node, list[Edge]] | None:
    exits: list[tuple[Edge, dict[str, Value]]] = []
    with frame.recorder.inside(_new_node(frame, loop)) as node:
        for _ in range(MAX_PASSES + 1):
            frame.registers |= first
            edges = frame.run(loop, guard)
            results = {name: frame.registers[name] for name in loop.results & frame.registers.keys()}
            exits += [(edge, results) for edge in edges if edge.target != loop.header]
            if not all(_is_certain(edge, guard) for edge, _ in exits):
                return None
            if not (back := [edge for edge in edges if edge.target == loop.header]):
                break
            first, node.unrolled_passes = frame.phi_values(loop.header, back), node.unrolled_passes + 1
            guard = guard._replace(domain=affine.union(edge.guard.domain for edge in back))
        else:
            return None
    for name in loop.results:
        if cases := [(edge.guard.domain, results[name]) for edge, results in exits if name in results]:
            frame.registers[name] = merged(cases)
    return node, [edge for edge, _ in exits]
