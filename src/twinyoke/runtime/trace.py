"""Timelines as a Chrome trace."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from twinyoke.files import write_atomically
from twinyoke.planning.program import Program
from twinyoke.planning.simulator import Slot


class Timeline(NamedTuple):
    kind: str
    """It begins with "measured" or "predicted"."""
    title: str
    program: Program
    slots: list[Slot]
    shift: float = 0.0


def write_trace(path: Path, timelines: list[Timeline]) -> None:
    events: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    tracks: dict[tuple[int, str], int] = {}
    for kind, title, program, slots, shift in timelines:
        process = processes.setdefault(kind, len(processes) + 1)
        for slot in slots:
            step = program.steps[slot.step]
            assert step.lane
            lane = step.lane + (f" {slot.unit}" if program.lanes[step.lane] > 1 else "")
            details = {"run": title, "region": str(step.region or ""), "predicted_us": step.seconds * 1e6}
            events.append(
                {
                    "ph": "X",
                    "name": step.name,
                    "cat": kind,
                    "pid": process,
                    "tid": tracks.setdefault((process, lane), len(tracks) + 1),
                    "ts": (slot.start + shift) * 1e6,
                    "dur": (slot.end - slot.start) * 1e6,
                    "args": details,
                }
            )
    for name, process in processes.items():
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}})
    for (process, name), track in tracks.items():
        where = {"pid": process, "tid": track}
        events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": name}})
    write_atomically(path, json.dumps({"traceEvents": events}).encode())
