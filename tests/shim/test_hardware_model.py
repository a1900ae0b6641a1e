"""The shim against hand-written CUDA: a GEMM whose layouts hold on an H100, and faults that it must name."""

import ctypes
import struct
from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest

import shim
import tilewright as tw
from shim import build, translate
from tilewright import passes
from tilewright.backends.cuda.helpers import Helpers
from tilewright.backends.cuda.module import Function, TensorMap

pytestmark = pytest.mark.skipif(bool(shim.why_unavailable()), reason=str(shim.why_unavailable()))

GEMM = """
  const u32 tiles = shared_address(shared_memory), staging = tiles + 32768, full = staging + 8192, empty = full + 16;
  const int t = threadIdx.x, rank = blockIdx.x % 2, m = blockIdx.x * 64;
  if (t == 0) for (int s = 0; s < 2; s++) mbarrier_init(full + 8 * s, 1), mbarrier_init(empty + 8 * s, 2);
  sync_cluster();
  if (t == 128)
    for (int k = 0; k < 5; k++) {
      const u32 s = k % 2, stage = tiles + s * 16384;
      mbarrier_wait(empty + 8 * s, (k / 2 & 1) ^ 1);
      mbarrier_expect(full + 8 * s, 16384);
      tma_load_2d(stage, &arguments.maps[0], full + 8 * s, k * 64, m);
      tma_load_2d_multicast(stage + 8192 + rank * 4096, &arguments.maps[1], full + 8 * s, 0, k * 64 + rank * 32, 3);
    }
  if (t < 128) {
    float d[32];
    for (int k = 0; k < 5; k++) {
      const u32 stage = tiles + k % 2 * 16384;
      const u64 fields = 1ull << 16 | 64ull << 32 | 1ull << 62;
      mbarrier_wait(full + k % 2 * 8, k / 2 & 1);
      mma_fence();
      for (int i = 0; i < 4; i++)
        wgmma_m64n64k16_f16_f16_k_mn(d, descriptor(stage + 32 * i, fields), descriptor(stage + 8192 + 2048 * i, fields), k | i);
      mma_commit();
      mma_wait<1>();
      if (k > 0 && t < 2) mbarrier_arrive_at(empty + (k - 1) % 2 * 8, 1, t);
    }
    mma_wait<0>();
    for (int j = 0, row = t / 32 * 16 + t % 16; j < 4; j++) {
      const float *v = d + 8 * j;
      stmatrix<false>(staging + row * 128 + ((2 * j + t % 32 / 16) ^ row % 8) * 16,
        pair_f16(v[0], v[1]), pair_f16(v[2], v[3]), pair_f16(v[4], v[5]), pair_f16(v[6], v[7]));
    }
    fence_proxy_async_shared();
    named_barrier_sync(1, 128);
    if (t == 0) tma_store_2d(&arguments.maps[2], staging, 0, m), tma_store_commit(), tma_store_wait_read<0>();
  }
  sync_cluster();
"""  # noqa: E501


def run(
    body, *arrays, boxes=(), blocks=1, threads=64, cluster=1, shared_bytes=1024, seconds=60, chip="sm_90a"
):
    """Runs a function body, in which `x0`, `x1`... point to the arrays. The first few have tensor maps."""
    helpers = Helpers(passes.architecture(chip))
    helpers.tma_load(2, False), helpers.tma_load(2, True), helpers.tma_store(2)
    helpers.wgmma(64, tw.float16, tw.float16, "k", "mn"), helpers.atomic("add", tw.uint32)
    for dtype in (tw.int8, tw.float16, tw.float32):
        helpers.wgmma(8, dtype, dtype, "registers", "k"), helpers.mma_sync(dtype, dtype)
    helpers.mma_sync(tw.float8_e4m3fn, tw.float8_e4m3fn), helpers.atomic("add", tw.bfloat16)
    fields = f"TensorMap maps[{len(boxes)}];" * bool(boxes) + f"u32 *pointers[{len(arrays)}];"
    names = "".join(f"u32 *x{i} = arguments.pointers[{i}];\n" for i in range(len(arrays)))
    code = (
        f'struct f_arguments {{ {fields} }};\nextern "C" __global__ __cluster_dims__({cluster}, 1, 1) '
        f"void f(const __grid_constant__ f_arguments arguments) {{\n{names}{body}\n}}"
    )
    maps = [TensorMap(i, arrays[i].itemsize, box, box[0] * arrays[i].itemsize) for i, box in enumerate(boxes)]
    function = Function("f", threads, cluster, shared_bytes, maps, list(range(len(arrays))), "", 0)
    device = shim.Device(seconds, chip)
    device.memory = [np.lib.array_utils.byte_bounds(x) for x in arrays]
    (handle,) = device.load("\n\n".join([*helpers.needed_by(code), code]).encode(), [function])
    packed = b"".join(
        device.map_encoder(map)(x.ctypes.data, x.shape[::-1], x.strides[:1])
        for map, x in zip(maps, arrays, strict=False)
    ) + struct.pack(f"<{len(arrays)}Q", *(x.ctypes.data for x in arrays))
    config = struct.pack("<7I", blocks, 1, 1, threads, 1, 1, shared_bytes)
    device.launch(config, handle, ctypes.byref(ctypes.c_char_p(packed)), None)


def integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def gemm_is_right(body):
    a, b = integers((200, 296), np.float16), integers((296, 56), np.float16, 1)
    out = np.full((200, 56), np.nan, np.float16)
    run(
        body,
        a,
        b,
        out,
        boxes=[[64, 64], [64, 32], [64, 64]],
        blocks=4,
        threads=160,
        cluster=2,
        shared_bytes=41000,
    )
    return np.array_equal(out, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("seed", range(3))
def test_a_pipelined_multicast_gemm(seed, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_SHIM_SEED", str(seed))
    assert gemm_is_right(GEMM)


@pytest.mark.parametrize(
    ("old", "new"),
    [("mma_wait<1>", "mma_wait<2>"), ("named_barrier_sync(1, 128);", ""), ("64ull << 32", "32ull << 32")],
)
def test_a_broken_gemm_gives_wrong_values(old, new):
    assert not gemm_is_right(GEMM.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("s, 16384)", "s, 16400)", r"(?s)deadlock.*wait for an event\n  line \d+: mbarrier_wait\(full"),
        ("fence_proxy_async_shared();", "", "no proxy fence"),
        (", tma_store_wait_read<0>()", "", "before thread 0 waited for a bulk store"),
        ("s, 2);\n  sync_cluster();", "s, 2);", "not initialised"),
    ],
)
def test_a_broken_gemm_is_refused(old, new, message):
    with pytest.raises(shim.Fault, match=message):
        gemm_is_right(GEMM.replace(old, new))


@pytest.mark.parametrize(
    ("dtype", "name"), [(np.int8, "k32_s8_s8"), (np.float16, "k16_f16_f16"), (np.float32, "k8_tf32_tf32")]
)
def test_ldmatrix_gives_the_register_operand_of_an_mma(dtype, name):
    depth = 32 // np.dtype(dtype).itemsize
    a, b = integers((64, depth), dtype), integers((8, depth), dtype, 1)
    out = np.zeros((64, 8), np.int32 if dtype is np.int8 else np.float32)
    body = f"""
      const u32 t = threadIdx.x, base = shared_address(shared_memory);
      for (int i = t; i < 576; i += 128) *(u32 *)(shared_memory + swizzle<32>(4 * i)) = i < 512 ? x0[i] : x1[i - 512];
      fence_proxy_async_shared(), sync_block();
      u32 a[4];
      {"int" if dtype is np.int8 else "float"} d[4];
      ldmatrix<false>(a, base + swizzle<32>((t / 32 * 16 + t % 16) * 32 + t % 32 / 16 * 16));
      mma_fence(), wgmma_m64n8{name}_registers_k(d, a, descriptor(base + 2048, 16ull << 32 | 3ull << 62), false);
      mma_commit(), mma_wait<0>();
      for (int i = 0; i < 4; i++) x2[(t / 32 * 16 + t % 32 / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = bits_of(d[i]);
    """  # noqa: E501
    run(body, a, b, out, threads=128, shared_bytes=2304)
    assert np.array_equal(out, a.astype(float) @ b.astype(float).T)


@pytest.mark.parametrize(("load", "store"), [("true", "false"), ("false", "true")])
def test_matrices_are_transposed_on_either_side(load, store):
    x = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    expected = x.transpose(0, 2, 1).copy()
    body = f"""
      u32 *row = (u32 *)shared_memory + 4 * threadIdx.x, r[4];
      load_vector<4>(row, x0 + 4 * threadIdx.x);
      ldmatrix<{load}>(r, shared_address(row));
      stmatrix<{store}>(shared_address(row), r[0], r[1], r[2], r[3]);
      store_vector<4, u32>(x0 + 4 * threadIdx.x, [&](int j) {{ return row[j]; }});
    """
    run(body, x, threads=32)
    assert np.array_equal(x, expected)


@pytest.mark.parametrize(("columns", "is_refused"), [(56, False), (53, True)])
def test_a_tma_store_clips_only_at_a_multiple_of_16_bytes(columns, is_refused):
    whole = np.zeros((8, 64), np.uint16)
    body = """
      if (threadIdx.x) return;
      tma_store_2d(&arguments.maps[0], shared_address(shared_memory), 0, 0);
      tma_store_commit(), tma_store_wait<0>();
    """
    with pytest.raises(shim.Fault, match="past the end of rows of 106") if is_refused else nullcontext():
        run(body, whole[:, :columns], boxes=[[64, 8]])
    assert whole.any(0).sum() == (0 if is_refused else columns)


@pytest.mark.parametrize(
    ("dtype", "name"), [(np.int8, "k32_s8_s8"), (np.float16, "k16_f16_f16"), (np.float32, "k8_tf32_tf32")]
)
def test_ldmatrix_gives_the_fragments_of_mma_sync(dtype, name):
    depth = 32 // np.dtype(dtype).itemsize
    a, b = integers((16, depth), dtype), integers((8, depth), dtype, 1)
    out = np.zeros((16, 8), np.int32 if dtype is np.int8 else np.float32)
    body = f"""
      const u32 t = threadIdx.x, base = shared_address(shared_memory);
      for (int i = t; i < 192; i += 32) ((u32 *)shared_memory)[i] = i < 128 ? x0[i] : x1[i - 128];
      sync_warp();
      u32 a[4], b[4];
      {"int" if dtype is np.int8 else "float"} d[4] = {{1, 1, 1, 1}};
      ldmatrix<false>(a, base + t % 16 * 32 + t / 16 * 16);
      ldmatrix<false>(b, base + 512 + t % 8 * 32 + t / 8 % 2 * 16);
      mma_m16n8{name}(d, a, b);
      for (int i = 0; i < 4; i++) x2[(t / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = bits_of(d[i]);
    """
    run(body, a, b, out, threads=32, chip="sm_80")
    assert np.array_equal(out, a.astype(float) @ b.astype(float).T + 1)


THREAD_COPY = """
  const u32 t = threadIdx.x, base = shared_address(shared_memory), landed = base + 1024;
  if (t == 0) mbarrier_init(landed, 66);
  sync_block();
  cp_async<16>(base + 16 * t, x0 + 4 * t, extent(250 - 4 * (int)t, 4) * 4);
  if (t == 0) mbarrier_arrive_early(landed, 2);
  mbarrier_arrive_after_copies(landed);
  mbarrier_wait(landed, 0);
  for (int i = t; i < 256; i += 64) x1[i] = ((u32 *)shared_memory)[i];
  mbarrier_wait(landed, 0);
"""


def copied(body):
    out = np.ones(256, np.uint32)
    run(body, np.arange(250, dtype=np.uint32), out, shared_bytes=1032, chip="sm_80")
    return out.tolist()


def test_cp_async_fills_with_zeros():
    assert copied(THREAD_COPY) == [*range(250), *[0] * 6]


def test_cp_async_has_not_landed_at_a_barrier():
    assert set(copied(THREAD_COPY.replace("mbarrier_wait(landed, 0)", "sync_block()", 1))) == {0xFFFFFFFF}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("250 -", "251 -", "a cp.async of 12 bytes is outside every tensor"),
        ("x0 + 4 * t", "x0 + 4 * t + 1", "source of a cp.async is not aligned"),
        ("base + 16 * t", "base + 8 * t", "not aligned to 16"),
        ("(landed, 66)", "(landed, 2)", "noComplete arrival of 2 completed a phase"),
        ("(landed, 66)", "(landed, 67)", "deadlock"),
        ("mbarrier_wait(landed, 0);", "", "ended with a cp.async"),
    ],
)
def test_a_broken_cp_async_is_refused(old, new, message):
    with pytest.raises(shim.Fault, match=message):
        copied(THREAD_COPY.replace(old, new))


@pytest.mark.parametrize(
    "body",
    ["fence_proxy_async_shared();", "sync_cluster();", "mma_fence();", "setmaxnreg_inc<64>();",
     "tma_store_commit();", "stmatrix<false>(0, 0, 0, 0, 0);", "mbarrier_expect(0, 16);",
     "atomic_add_bf16(x0, 0);", "pdl_wait();", "mma_m16n8k32_e4m3_e4m3((float *)x0, x0, x0);"],
)  # fmt: skip
def test_an_older_chip_lacks_newer_instructions(body):
    with pytest.raises(shim.Fault, match="this module is for sm_80"):
        run(body, np.zeros(64, np.uint32), chip="sm_80")


@pytest.mark.parametrize(("chip", "kib"), [("sm_80", 163), ("sm_86", 99), ("sm_90a", 227)])
def test_each_chip_has_its_own_shared_memory(chip, kib):
    x = np.zeros(1, np.uint32)
    run("x0[0] = 1;", x, shared_bytes=1024 * kib, chip=chip)
    assert x[0] == 1
    with pytest.raises(shim.Fault, match="shared bytes"):
        run("x0[0] = 1;", x, shared_bytes=1024 * kib + 1, chip=chip)


def test_blocks_can_wait_for_each_other():
    x = np.zeros(5, np.uint32)
    body = """
      if (threadIdx.x) return;
      while (atomic_add_u32(x0, 0) != 3 - blockIdx.x) {}
      x0[1 + blockIdx.x] = atomic_update(x0, [](u32 old) { return old + 1; });
    """
    run(body, x, blocks=4)
    assert x.tolist() == [4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x0[0] = x0[threadIdx.x + 1];", r"(?s)a load of 4 bytes is outside.*thread 63.*x0\[0\] ="),
        ("shared_memory[1024] = 0;", "outside the 1024 bytes of shared memory"),
        ("u32 r[4]; load_vector<4>(r, x0 + 2); x0[0] = r[0];", "misaligned"),
        ("u32 r[4] = {}; x0[0] = r[threadIdx.x % 5];", "index 4 is outside"),
        ("if (threadIdx.x % 2) sync_warp(); else shuffle_word(0, 1);", "diverged"),
        ("named_barrier_sync(1 + threadIdx.x / 32, 64);", "deadlock"),
        ("if (!threadIdx.x) while (!atomic_add_u32(x0, 0)) {}", "deadlock"),
        ("for (;;) {}", "time limit"),
    ],
)
def test_faults_are_named(body, message):
    with pytest.raises(shim.Fault, match=message):
        run(body, np.zeros(64, np.uint32), seconds=1)


def test_inline_ptx_is_unsupported():
    with pytest.raises(shim.Unsupported, match="native_twice has inline PTX"):
        translate.to_host('DEVICE int native_twice(int x) {\n  asm("add.s32 %0, %0, %0;" : "+r"(x));\n}', [])


@pytest.mark.parametrize(
    ("box", "sizes", "strides", "pointer"),
    [([64, 257], [8, 8], [16], 16), ([128, 8], [8, 8], [16], 16), ([64, 8], [0, 8], [16], 16),
     ([64, 8], [8, 8], [24], 16), ([64, 8], [8, 8], [16], 8)],
)  # fmt: skip
def test_bad_tensor_maps_are_refused(box, sizes, strides, pointer):
    with pytest.raises(shim.Fault, match="the driver would refuse"):
        shim.Device().map_encoder(TensorMap(0, 2, box, 128))(pointer, sizes, strides)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("f16", np.float16), ("bf16", ml_dtypes.bfloat16), ("e4m3", ml_dtypes.float8_e4m3fn),
     ("e5m2", ml_dtypes.float8_e5m2)],
)  # fmt: skip
@pytest.mark.parametrize("chip", ["sm_90a", "sm_80"])
def test_conversions_round_as_numpy_does(name, dtype, chip):
    # Every sign, exponent and top of the fraction, with tails on and around each format's ties.
    tails = np.array([0, 1, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
    x = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | tails).view(np.float32)
    limit = float(ml_dtypes.finfo(dtype).max) if np.dtype(dtype).itemsize == 1 else np.inf
    with np.errstate(all="ignore"):
        expected = x.clip(-limit, limit).astype(dtype).astype(np.float32)
    each = f"for (int i = threadIdx.x; i < {x.size}; i += 64)"
    run(f"{each} x0[i] = bits_of(widen_{name}(to_{name}(from_bits<float>(x0[i]))));", x, chip=chip)
    assert np.array_equal(x, expected, equal_nan=True)


def test_every_ptx_helper_has_a_model():
    both = [Helpers(passes.architecture(chip)) for chip in ("sm_90a", "sm_80")]
    models = "".join((build.SOURCES / file).read_text() for file in ("kernel.h", "runtime/interface.h"))
    name_of = {helpers.needed_by(name)[-1]: name for helpers in both for name in helpers.names()}
    names = [name_of[text] for text in translate.PTX_HELPERS]
    assert [name for name in names if f" {name}" not in models and f"*{name}" not in models] == []
