"""Kinds of attention head, and the plan that gives a kind to each head of a model. It needs no torch."""
