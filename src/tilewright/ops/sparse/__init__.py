"""The GEMM with a `Packed2to4` matrix."""
