"""The packages of the `cluster` extra are optional. This module loads without them."""

import importlib.util


def require_installed(*modules: str) -> None:
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        raise ValueError(
            f"this needs {' and '.join(missing)}: install the extra, with pip install '.[cluster]'"
        )
