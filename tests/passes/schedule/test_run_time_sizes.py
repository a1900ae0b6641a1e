"""A store leaves by TMA wherever the sizes allow it, however the kernel comes by them."""

import pytest
import torch

import tilewright as tw
from data import Output, random
from passes.schedule.test_epilogue_overlap import on_hopper
from remarks import about, like, remarks_of
from tilewright.kernels.matmul import matmul_auto


@tw.jit
def by_way_of(a, b, out, rows: int, columns: int, *, form):
    if form == "workspace":
        result = tw.workspace((a.shape[0], b.shape[0]), out.dtype)
    elif form == "products":
        result = tw.workspace((rows // 2, 2, 2 * rows, 3 * columns), out.dtype)[1, 1]
    else:
        result = out[:rows, :columns]
    for m, n in tw.parallel((rows, 2 * columns // 2), (64, 64)):
        acc = tw.zeros((m, n))
        for k in tw.tiles(a.shape[1], 64):
            acc += a[m, k] @ b[n, k].T
        result[m, n] = acc
    for m, n in tw.parallel((rows, columns), (8, 64)):
        out[m, n] = result[m, n]


FORMS = ["workspace", "products", "slice"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("columns", "how"), [(512, "tma"), (511, "synchronous")])
def test_a_store_takes_tma_if_its_rows_end_on_16_bytes(form, columns, how):
    arguments = like(512, 512), like(columns, 512), like(512, 512), 512, columns
    assert about(remarks_of(by_way_of, *arguments, form=form), "store")[0].how == how


@on_hopper
@pytest.mark.parametrize("form", FORMS[1:])
def test_one_kernel_serves_aligned_and_unaligned_sizes(target, form):
    a, b = random(70, 72), random(80, 72)
    for columns in (72, 75):
        out = Output(70, 80)
        out.tensor[:, columns:] = 7
        target.run(by_way_of, a, b, out.tensor, 70, columns, form=form)
        expected = a.double() @ b.double().T
        expected[:, columns:] = 7
        out.check(expected, sums=72)


@pytest.mark.parametrize(("m", "n", "k"), [(16, 8192, 8192), (384, 384, 50000)], ids=["thin", "split"])
def test_threads_store_what_tma_would_not_speed_up(m, n, k):
    a, b, out = (torch.empty(x, dtype=torch.bfloat16, device="meta") for x in ((m, k), (n, k), (m, n)))
    source = matmul_auto.compile(a, b.T, out).source
    assert "tma_load" in source and "tma_store" not in source
