"""Measure a model against its original: samples of text, probes, metrics and the report."""
