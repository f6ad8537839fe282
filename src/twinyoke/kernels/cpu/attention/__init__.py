"""Attention kernels. `twinyoke.attention.reference` states what each computes."""
