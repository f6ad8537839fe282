"""Let commands share a group of options, which typer has no way to declare."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each dataclass parameter as the dataclass's fields, and pass `command` an instance."""
    groups, parameters = {}, []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        members = [parameter]
        if isinstance(group := parameter.annotation, type) and dataclasses.is_dataclass(group):
            groups[name], members = group, list(inspect.signature(group).parameters.values())
        parameters += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            members = {field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            values[name] = group(**members)
        command(**values)

    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
