"""The kernel generator: Python that emits LLVM vector code, and compiles it."""
