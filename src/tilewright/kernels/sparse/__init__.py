"""2:4 sparse matrices: their packed format, and the GEMM on the sparse tensor cores."""
