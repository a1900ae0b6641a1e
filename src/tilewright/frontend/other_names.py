"""What to write in place of the names and keywords of NumPy, PyTorch and Triton."""

_GRID = "Loop over the tiles instead: for m in tw.parallel(size, tile)."
_INDEX = "Index the tensor, as in x[m]. A span is clipped at the edge, so there is no mask."
_REPEAT = "Split the longer axis with .reshape(rows, -1, count), and broadcast against x[:, :, None]."
_MASK = "Use tw.where, as in tw.where(m.indices()[:, None] >= n.indices(), x, 0)."

_GROUPS = {
    # Kernels and loops
    "program_id num_programs": _GRID,
    "constexpr": "A keyword-only parameter is a compile-time constant, as in def kernel(x, *, block=128).",
    "constexpr_function": "Mark a helper with @tw.inline. What it computes from constants is a constant.",
    "Config": 'List the choices, as in @tw.autotune({"block": [64, 128], "warps": [4, 8]}).',
    "heuristics": "Use tw.auto for a tile size, or choose the constant in the caller.",
    "next_power_of_2": "Use the size as it is: a tile need not be a power of two.",
    "range": "Use for k in tw.tiles(stop, size), or Python's range.",
    "static_range": "Use tw.unroll(range(n)).",
    "condition": "Use a plain while loop.",
    "swizzle2d": "Leave it out: the scheduler orders the tiles of a tw.parallel for the L2 cache.",
    "multiple_of max_contiguous max_constancy assume": "Leave it out: alignment is read from the arguments.",
    "debug_barrier": "Leave it out: the compiler places the barriers.",
    "static_assert device_assert": "Use assert.",
    "static_print device_print": "Use print.",
    "inline_asm_elementwise": "Use tw.native.",
    "map_elementwise": "Call a @tw.inline function on the tiles, with tw.where for its branches.",
    "math extra libdevice": "Maths functions stand at the top, as in tw.exp. For others, use tw.native.",
    # Memory
    "load load_tensor_descriptor": _INDEX,
    "store_tensor_descriptor": "Assign to the tensor, as in out[m, n] = x.",
    "make_block_ptr make_tensor_descriptor tensor_descriptor advance": (
        "Index the tensor by spans, as in x[m, k]. The compiler uses TMA where it can."
    ),
    "pointer_type tensor const": "An argument is a tw.Tensor, and x[m] is a part of it.",
    "stride strides": "Index the tensor by its axes; any strides work.",
    "empty": "Use tw.zeros for a tile, or tw.workspace for memory.",
    "atomic_xchg atomic_store": "Use tw.atomic_exchange.",
    "atomic_load atomic_poll": 'Use tw.atomic_add(x[i], 0, order="acquire"), in a while loop to wait.',
    "histogram": "Use tw.atomic_add(counts[bins], 1), where bins is a tile of integers.",
    # Types
    "to cast float half long type": "Use .astype(dtype).",
    "dtype": "Use tw.DType.",
    "int1": "Use tw.bool.",
    "float8e4nv": "Use tw.float8_e4m3fn.",
    "float8e5": "Use tw.float8_e5m2.",
    "float8e4b8 float8e4b15 float8e5b16": "The 8-bit floats are tw.float8_e4m3fn and tw.float8_e5m2.",
    "item": "A scalar needs no conversion; int(x) and float(x) work too.",
    "array to_tensor": "Use tw.stack, tw.full or tw.arange.",
    "clone": "Use .copy().",
    # Shapes
    "trans t": "Use .T.",
    "mT": "Use .T for a matrix, and else .transpose(*axes).",
    "permute": "Use .transpose(*axes).",
    "reshape view": "Use x.reshape(shape).",
    "flatten ravel": "Use .reshape(-1).",
    "unsqueeze expand_dims": "Index with None, as in x[:, None].",
    "squeeze": "Index with 0, as in x[:, 0].",
    "broadcast": "Operands broadcast by themselves, or use tw.broadcast_to.",
    "repeat repeat_interleave": _REPEAT,
    "interleave": "Use tw.stack([a, b], -1) and .reshape.",
    "join": "Use tw.stack([a, b], -1).",
    "split": "Use slices, as in x[..., 0] and x[..., 1].",
    "cat": "Use tw.concatenate.",
    "gather": "Use tw.take_along_axis(x, indices, axis) on a tile, or x[indices] on a tensor.",
    "newaxis": "Use None.",
    "numel": "Use .size.",
    # Arithmetic
    "dot": "Use a @ b, and acc += a @ b to accumulate.",
    "dot_scaled": "Scale the dot of each block, as in acc += (a @ b) * a_scale[:, None] * b_scale.",
    "add": "Use a + b.",
    "sub": "Use a - b.",
    "mul": "Use a * b.",
    "fdiv div_rn": "Use a / b.",
    "pow": "Use a ** b.",
    "logical_and": "Use a & b.",
    "logical_or": "Use a | b.",
    "sqrt_rn": "Use tw.sqrt.",
    "umulhi": "Use (a.astype(tw.uint64) * b >> 32).astype(tw.uint32).",
    "clamp": "Use tw.clip.",
    "relu": "Use tw.maximum(x, 0).",
    "tril triu masked_fill": _MASK,
    "softmax": "Take e = tw.exp(x - x.max(-1, keepdims=True)), and then e / e.sum(-1, keepdims=True).",
    "associative_scan": "Use tw.scan(combine, xs, axis), where combine takes (earlier, later).",
    "xor_sum": "Use tw.reduce(lambda a, b: a ^ b, x, axis).",
    "reduce_or": "Use tw.reduce(lambda a, b: a | b, x, axis), or x.any(axis) for booleans.",
    "bitonic_merge": "Use tw.sort.",
    "randint randint4x philox": "Use tw.random_bits(seed, counter). Four consecutive counters share a block.",
    "rand4x uint_to_uniform_float": "Use tw.rand(seed, counter). Four consecutive counters share a block.",
    "randn4x pair_uniform_to_normal": "Use tw.randn(seed, counter). Four consecutive counters share a block.",
}
NAMES = {name: advice for names, advice in _GROUPS.items() for name in names.split()}

# These apply where the function has the keyword on the right.
RENAMED_KEYWORDS = {
    "dim": "axis", "keepdim": "keepdims", "keep_dims": "keepdims", "allow_tf32": "tf32", "sem": "order",
    "val": "value", "cmp": "expected", "offset": "counter", "end": "stop", "descending": "largest",
}  # fmt: skip
KEYWORDS = {
    "mask": "Edges need no mask. Elsewhere, give a value that changes nothing: tw.where(mask, value, 0).",
    "return_indices": "Take the indices with x.argmax(axis) or x.argmin(axis).",
    "propagate_nan": "Leave it out: a NaN always gives NaN.",
    "input_precision": "A float32 dot is exact, or else use tw.matmul(a, b, tf32=True).",
    "n_rounds": "Leave it out: there are always ten rounds.",
    "dtype": "Cast with .astype(dtype).",
    "scope": "Leave it out: every block of the GPU sees an atomic.",
}
LAUNCH_OPTIONS = {
    "num_stages": "Use @tw.jit(stages=...), or leave it to the scheduler.",
    "num_warps": "Use @tw.jit(warps=...), or leave it to the scheduler.",
    "num_ctas": "Use @tw.jit(cluster=...), or leave it to the scheduler.",
}
STORE = (
    "Assign to the tensor, as in out[m] = value. A span is clipped at the edge, so that needs no mask. "
    "To skip other elements, use tw.store(out, m, value, where=mask)."
)
LAUNCH = f"Call it as it is, without a grid. {_GRID}"
