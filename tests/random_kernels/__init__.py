"""Seeded random plain kernels, whose results on each target are compared with NumPy's.

    PYTHONPATH=src:tests python -m random_kernels --target shim --count 200 --jobs 2

`statements`, `tiles`, `views` and `scalars` write a kernel into a `program.Program`. The same source then
runs on `numpy_language`, where each float carries a bound on how far a correct result may lie from it. The
bound is zero unless rounding depends on the order of a sum or on a library function.

Besides those general kernels, `families` has kinds that aim at one part of the compiler, such as loops around
several dots. `--family` chooses among them.
"""
