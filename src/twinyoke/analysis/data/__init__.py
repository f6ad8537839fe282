"""Which elements of which arrays each part of a program uses, and how values flow between the parts."""
