"""Measure this machine, by timing the very code that plans will run."""

__all__: list[str] = []
