"""Matrix products on the CPU. To multiply by a weight, start at `weight.py`.

A float product is made of tiles of `microkernel.py`, on panels from `packing.py`. `integer.py` has both for
ggml's quantized weights. A driver is the loops around them. Drivers differ in which operand they copy:

    panels.py         x w^T for a Weight    packs a panel of the weight at a time; threads share the panels
    update.py         c -= a b^T on tiles   packs both operands, or only the small one; on one thread
    fused/kernel.py   in a fused operator   packs the activations, and reads the weight in place
    streaming.py      x w^T for few tokens  copies nothing
    int8.py           x w^T in a model      reads weights that were rotated, rounded and packed once

A new weight format is a class that fits `weight.Format`, and an entry in `weight.FORMATS`.
"""
