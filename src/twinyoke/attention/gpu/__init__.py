"""Cut a problem into launches of the Triton kernels. Its modules import Triton."""
