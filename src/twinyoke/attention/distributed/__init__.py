"""Attention over a sequence that is split across the ranks of a `torch.distributed` group."""
