"""`twinyoke doctor`"""

import dataclasses
import json
import sys

from ..display import open_console
from ..exits import FAULT_FOUND
from ..inputs import AsJson


def doctor(as_json: AsJson = False) -> None:
    """Show the CPU, devices, packages and files in use, and the path that each operator will take."""
    from twinyoke.doctor.checks import examine

    sections = examine()
    broken = [own.name for findings in sections.values() for own in findings if own.status == "broken"]
    if as_json:
        print(json.dumps(sections, default=dataclasses.asdict))
    else:
        width, lines = max(len(own.name) for findings in sections.values() for own in findings), []
        for title, findings in sections.items():
            lines.append(title.capitalize())
            for own in findings:
                lines.append(f"  {own.status:<7}  {own.name:<{width}}  {own.value}")
                lines += [f"{'':{width + 15}}{own.reason}"] * bool(own.reason)
        lines.append(f"\nBroken: {', '.join(broken)}." if broken else "\nNothing is broken.")
        open_console().print("\n".join(lines))
    if broken:
        sys.exit(FAULT_FOUND)
