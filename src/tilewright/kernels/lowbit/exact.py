"""A vector times a low-bit matrix in float32: each set bit adds its element, and nothing is multiplied."""

import tilewright as tw
from tilewright.kernels.common.activations import silu
from tilewright.kernels.lowbit.layout import CHUNK, STRIP, WORDS, Format, check_packed


@tw.jit(warps=4)
def exact_gemv(
    x: tw.Tensor,
    codes: tw.Tensor,
    scales: tw.Tensor,
    gate_codes: tw.Tensor | None,
    gate_scales: tw.Tensor | None,
    norm: tw.Tensor | None,
    residual: tw.Tensor | None,
    out: tw.Tensor,
    eps: float,
    *,
    form: Format,
    words: int = 64,
) -> None:
    """A block takes a strip, `words` words of each row at a time."""
    (M, K), N, groups = x.shape, out.shape[1], CHUNK // form.group
    assert out.shape[0] == M and K > 0
    check_packed(codes, scales, N, K, form)
    matrices = [codes] if gate_codes is None else [codes, gate_codes]
    for m, n in tw.parallel((M, N), (None, STRIP)):
        strip = n.start // STRIP
        total, gate_total = tw.zeros((words, STRIP), tw.float32), tw.zeros((words, STRIP), tw.float32)
        squares = tw.zeros((words, 1), tw.float32)
        for first in range(0, codes.shape[2], words):
            word = first + tw.arange(words)
            held = tw.minimum(word, max(codes.shape[2] - 1, 0))
            planes = [[its[p, strip, held, :STRIP] for p in range(form.bits)] for its in matrices]
            for part in tw.unroll(range(groups)):
                group = held // WORDS * groups + part
                is_real = ((word == held) & (group < K // form.group))[:, None]
                first_column = tw.minimum(group, max(K // form.group - 1, 0)) * form.group
                columns = (first_column + held % WORDS * 2)[:, None]
                sums, gate_sums = tw.zeros((words, STRIP), tw.float32), tw.zeros((words, STRIP), tw.float32)
                whole = tw.zeros((words, 1), tw.float32)
                for i in tw.unroll(range(form.group // 8)):
                    for h in tw.unroll(range(2)):
                        value = tw.where(is_real, x[m, columns + (8 * i + h)].astype(tw.float32), 0)
                        if norm is not None:
                            squares += value * value
                            value *= norm[columns + (8 * i + h)].astype(tw.float32)
                        bit = 1 << part * 8 + i + 16 * h
                        whole += value
                        sums = _added(sums, planes[0], bit, value)
                        gate_sums = _added(gate_sums, planes[-1], bit, value)
                # A weight is 2 * code - 1, or code - 1.
                total += (sums * (3 - form.bits) - whole) * scales[strip, group, :STRIP]
                if gate_scales is not None:
                    gate_total += (gate_sums * (3 - form.bits) - whole) * gate_scales[strip, group, :STRIP]
        factor = 1.0 if norm is None else tw.rsqrt(squares.sum() / K + eps)
        result = total.sum(0) * factor
        if gate_codes is not None:
            result *= silu(gate_total.sum(0) * factor)
        out[m, n] = result[: len(n)] + (0.0 if residual is None else residual[m, n].astype(tw.float32))


@tw.inline
def _added(sums: tw.Tile, planes: list[tw.Tile], bit: int, value: tw.Tile) -> tw.Tile:
    """`sums + code * value`, for the codes at the bit of the words that the mask `bit` has set."""
    for p, plane in enumerate(planes):
        sums = tw.where(plane.view(tw.uint32) & bit != 0, sums + value * (1 << p), sums)
    return sums
