"""Find the cheapest plan within a budget. docs/models/convert.md describes the method."""
