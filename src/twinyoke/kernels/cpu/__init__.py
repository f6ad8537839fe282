"""CPU kernels: Python functions that emit LLVM vector code for this machine."""
