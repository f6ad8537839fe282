import os
from types import SimpleNamespace

from twinyoke.ggml.bindings import Ggml


def test_a_system_without_dlopen_s_flags_has_no_team(monkeypatch):
    """Windows is one."""
    monkeypatch.delattr(os, "RTLD_NOLOAD", raising=False)
    assert Ggml.team(SimpleNamespace(library=object())) is None
