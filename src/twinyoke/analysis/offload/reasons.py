"""Why each task runs where it does."""

from ..tasks.pieces import Part
from .split import Split


def reason_for(part: Part, split: Split) -> str:
    program, problem = split.program, split.problem
    inside = program.inside(part)
    if part in split.chosen:
        return "chosen"
    if holder := next((task for task in split.chosen if part in task.walk()), None):
        return f"it is part of {holder.name}"
    if inside <= split.offloaded:
        return "each of its parts is chosen"
    if split.accelerator is None:
        return "there is no accelerator to use"
    if pinned := program.counts.pinned(part.item):
        return pinned
    if refused := [piece for piece in sorted(inside) if piece in split.refusals]:
        refusal = split.refusals[refused[0]]
        return refusal if not part.inner else f"of its part {program.pieces[refused[0]].name}: {refusal}"
    if not part.is_task:
        return "statements go only with the task around them"
    if program.counts.omits_work(part.item):
        return "some of its work is unknown, and the rest does not pay"
    pieces = split.offloaded | inside
    if (held := problem.held(pieces)) > problem.memory:
        return f"with it, the device would hold {held:,} bytes, and the budget is {problem.memory:,.0f}"
    replaced = [index for index in split.selection.chosen if problem.candidates[index].pieces <= inside]
    saved = sum(problem.candidates[index].change for index in replaced)
    saved -= problem.candidates[split.candidates.index(part)].change
    if saved <= 0:
        launches = sum(program.kinds.launches(piece.item) for piece in part.pieces)
        cause = ""
        if launches > 10 * program.runs(part):
            cause = f": its steps wait for each other, and need {launches:,.0f} launches"
        return ("the rest of it" if replaced else "it") + f" is no faster on {split.accelerator.name}{cause}"
    if (moving := problem.transfer_time(pieces) - problem.transfer_time(split.offloaded)) >= saved:
        return f"moving its data would take {moving:.2g} s, and it would save {saved:.2g} s"
    return "the search stopped before it was tried"
