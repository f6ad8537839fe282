"""`twinyoke doctor`"""

import sys

from ..display import print_json, show
from ..exits import FAULT_FOUND
from ..inputs import AsJson


def doctor(as_json: AsJson = False) -> None:
    """Show the CPU, devices, packages and files in use, and the path that each operator will take."""
    from twinyoke.doctor.checks import examine

    sections = examine()
    findings = [finding for section in sections.values() for finding in section]
    broken = [finding.name for finding in findings if finding.status == "broken"]
    if as_json:
        print_json(sections)
    else:
        width = max(len(finding.name) for finding in findings)
        for title, section in sections.items():
            show(title.capitalize())
            for finding in section:
                show(f"  {finding.status:<7}  {finding.name:<{width}}  {finding.value}")
                if finding.reason:
                    show(f"{'':{width + 15}}{finding.reason}")
        show("", f"Broken: {', '.join(broken)}." if broken else "Nothing is broken.")
    if broken:
        sys.exit(FAULT_FOUND)
