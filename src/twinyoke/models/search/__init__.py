"""Find the cheapest plan within a budget. docs/convert.md describes the method."""
