"""Schedules as bars of text, on one scale."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..display import duration

if TYPE_CHECKING:
    from twinyoke.planning.simulator import Schedule

_WIDTH = 60


def timeline_lines(schedules: dict[str, Schedule]) -> list[str]:
    """A line for each engine. In each cell, # is busy most of the time, + some of it, and . idle."""
    cell = max(schedule.seconds for schedule in schedules.values()) / _WIDTH
    margin = max(len(lane) for schedule in schedules.values() for lane in schedule.program.lanes)
    lines = []
    for name, schedule in schedules.items():
        lines.append(f"{name}: {duration(schedule.seconds)}")
        for lane in schedule.program.lanes:
            slots = [slot for slot in schedule.slots if schedule.program.steps[slot.step].lane == lane]
            shares = [
                sum(max(0.0, min(slot.end / cell, i + 1) - max(slot.start / cell, i)) for slot in slots)
                for i in range(max(1, round(schedule.seconds / cell)))
            ]
            bar = "".join("#" if share > 0.5 else "+" if share > 0.02 else "." for share in shares)
            lines.append(f"  {lane:<{margin}} |{bar}|")
    return lines
