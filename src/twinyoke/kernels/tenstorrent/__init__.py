"""Kernels in TT-Lang, for Tenstorrent's Tensix cores. They have run on the vendor's simulator only."""
