import pytest
import torch

import tilewright as tw
from tilewright.harness import Case, InOut, Input, Mismatch, Output, validate
from tilewright.harness.case import make_inputs
from tilewright.harness.guard_bands import Guarded

SHAPE = (40, 100)
DTYPES = [
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64,
    torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32,
    torch.float64,
]  # fmt: skip
PLATFORMS = ["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@tw.jit
def copy(x, out, *, skip=False, scribble=False):
    for m, n in tw.parallel(x.shape, (16, 32)):
        if not (skip and m.start == 16 and n.start == 64):
            out[m, n] = x[m, n]
        if scribble and m.start == 0 and n.start == 0:
            x[3, 5] = 1000


@tw.jit
def axpy(factor, x, bias, y):
    for i in tw.parallel(x.shape[0], 64):
        y[i] += factor * x[i] + (0 if bias is None else bias[i])


def copying(dtype=torch.float32, shape=SHAPE, golden=lambda x: x, init=None, **constants):
    arguments = {"x": Input(shape, dtype, init=init), "out": Output(shape, dtype)}
    return Case(copy, arguments, golden, constants=constants)


def failure(case, platform="sim"):
    with pytest.raises(Mismatch) as raised:
        validate(case, platform)
    return str(raised.value)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_scalars_none_and_updates(platform):
    arguments = {"factor": 0.5, "x": Input((100,)), "bias": None, "y": InOut((100,))}
    checked = validate(Case(axpy, arguments, lambda factor, x, _, y: y.add_(factor * x)), platform)
    assert torch.allclose(checked.outputs["y"], checked.inputs["y"] + checked.inputs["x"] / 2)
    assert 0 < checked.errors["y"] < 1e-7


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("init", [None, 0], ids=["random", "zeros"])
def test_an_unwritten_tile_fails_in_every_dtype(dtype, init):
    assert validate(copying(dtype, init=init)).errors == {"out": 0}
    assert "512 of 4,000 elements are wrong" in failure(copying(dtype, init=init, skip=True))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_map_shows_the_tile(platform):
    lines = failure(copying(skip=True), platform).splitlines()
    assert "512 of them NaN or never written" in lines[1] and "in tiles of 4 x 4" in lines[-11]
    rows = {int(line.split()[0]): line.split()[1] for line in lines[-10:]}
    assert rows == {r: "." * 16 + ("?" if 16 <= r < 32 else ".") * 8 + "." for r in range(0, 40, 4)}


def test_the_worst_elements_come_first():
    errors = torch.zeros(SHAPE)
    errors[1, 1], errors[30, 7], errors[39, 99] = 1, -3, 2
    lines = failure(copying(golden=lambda x: x + errors, init=0)).splitlines()
    assert [line.strip() for line in lines[3:6]] == [
        "out[30, 7] is 0 and should be -3",
        "out[39, 99] is 0 and should be 2",
        "out[1, 1] is 0 and should be 1",
    ]


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_changed_input_fails(platform):
    text = failure(copying(scribble=True), platform)
    assert "'x': 1 of 4,000 elements of this input were changed" in text and "x[3, 5] is 1000" in text


@pytest.mark.parametrize("name", ["x", "out"])
@pytest.mark.parametrize(("offset", "side"), [(-1, "before its start"), (4000, "past its end")])
def test_a_stray_write_fails(monkeypatch, name, offset, side):
    """The language clips every view, so only a fault in a back end could make one."""

    def faulty(**arguments):
        x = arguments[name]
        arguments["out"].copy_(arguments["x"])
        x.as_strided((1,), (1,), x.storage_offset() + offset).zero_()

    monkeypatch.setattr(copy, "on", lambda platform: faulty)
    assert failure(copying()).splitlines()[1:] == [f"'{name}': the kernel wrote 4 bytes {side}"]


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.is_floating_point], ids=str)
def test_a_stray_read_gives_nan(dtype):
    x = Guarded(Input((8,), dtype), torch.zeros(8), torch.device("cpu")).tensor
    around = x.as_strided((10,), (1,), x.storage_offset() - 1).float()
    assert around.isnan().tolist() == [True, *[False] * 8, True] and x.data_ptr() % 16 == 0


def test_empty_tensors_pass():
    for dtype in (torch.float32, torch.int32):
        assert validate(copying(dtype, (0, 5))).outputs["out"].shape == (0, 5)


def test_inputs_are_seeded_apart_and_leave_torch_alone():
    def inputs(seed, *names):
        arguments = {name: Input((50,)) for name in names} | {"out": Output((1,))}
        return make_inputs(Case(copy, arguments, torch.neg, seed=seed))

    state = torch.get_rng_state()
    a, b = inputs(0, "a", "b").values()
    assert torch.equal(b, inputs(0, "b")["b"]) and a.min() < 0 < a.max()
    assert not torch.equal(a, b) and not torch.equal(b, inputs(1, "b")["b"])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Input(5), "a shape must be a tuple"),
        (lambda: Input((5,), tw.float32), "must be torch's"),
        (lambda: Case(print, {}, print), "marked @tw.jit"),
        (lambda: Case(copy, [Input(SHAPE)], print), "must be a dict"),
        (lambda: Case(copy, {"x": torch.ones(3)}, print), "'x' must be an Input"),
        (lambda: Case(copy, {"x": Input(SHAPE)}, print), "nothing would be checked"),
        (lambda: Case(copy, {"y": Input(SHAPE), "out": Output(SHAPE)}, torch.neg), "'[xy]'"),
        (
            lambda: Case(copy, {"x": Input(SHAPE), "out": Output(SHAPE)}, lambda x, out: x),
            r"called with \(x\)",
        ),
        (lambda: copying(golden=lambda x: x[0]), r"gave shape \(100,\)"),
        (lambda: copying(golden=lambda x: None), "gave NoneType"),
        (lambda: copying(golden=lambda x: (x, x)), "returned 2"),
        (lambda: copying(init=lambda shape: torch.ones(3)), "its initialiser gave"),
        (lambda: copying(x=1), "'x' is both an argument and a constant"),
    ],
)
def test_a_bad_case_is_refused(make, message):
    with pytest.raises(tw.ArgumentError, match=message):
        validate(make())
