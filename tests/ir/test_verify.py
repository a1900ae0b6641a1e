"""The verifier refuses IR that no pass should have made."""

import pytest

from passes.lowering import find, gemm_ir
from tilewright import ir, passes
from tilewright.ir import Level


@pytest.fixture
def plain():
    return gemm_ir()


@pytest.fixture(params=["sm_90a", "sm_80"])
def explicit(request):
    kernel = passes.lower(gemm_ir(), passes.architecture(request.param)).scheduled
    ir.verify(kernel, Level.EXPLICIT)
    return kernel


def assert_refused(kernel, level, complaint):
    with pytest.raises(ir.MalformedIR, match=complaint):
        ir.verify(kernel, level)


def remove(kernel, ops):
    for block in [block for op in kernel.body.walk() for block in op.blocks]:
        block.ops = [op for op in block.ops if op not in ops]


def test_a_parallel_inside_a_launch(explicit):
    loop = ir.Op("parallel", [ir.Const(1)], attrs={"steps": (1,)}, blocks=[ir.Block([ir.Value(ir.INDEX)])])
    find(explicit, "role")[0].body.ops.append(loop)
    assert_refused(explicit, Level.EXPLICIT, "'parallel' does not exist at the explicit level")


@pytest.mark.parametrize(("owner", "place"), [("launch", "launch"), ("role", "role")])
def test_a_parallel_inside_an_authors_launch(plain, owner, place):
    role = ir.Op("role", [], attrs={"name": "main", "warps": 4, "registers": None}, blocks=[ir.Block()])
    attrs = {"cluster": 1, "exit_sync": True}
    plain.body.ops.append(ir.Op("launch", [ir.Const(1)], attrs=attrs, blocks=[ir.Block(ops=[role])]))
    ir.verify(plain)
    (loop,) = find(plain, "parallel")
    plain.body.ops.remove(loop)
    find(plain, owner)[0].body.ops.append(loop)
    assert_refused(plain, Level.PLAIN, f"'parallel' cannot stand in {place} code")


def test_an_explicit_operation_outside_a_role(plain):
    find(plain, "parallel")[0].body.ops.append(ir.Op("mma_wait", [], attrs={"pending": 0}))
    assert_refused(plain, Level.PLAIN, "'mma_wait' cannot stand in parallel code")


def test_a_tile_on_the_host_until_it_is_outlined(plain):
    b = ir.Builder()
    b.iota((8,), 0)
    plain.body.ops += b.root.ops
    ir.verify(plain, Level.PLAIN)
    assert_refused(plain, Level.OUTLINED, "'iota' cannot stand in host code")


def test_a_barrier_before_lowering(explicit):
    find(explicit, "role")[0].body.ops.append(ir.Op("barrier", []))
    ir.verify(explicit, Level.LOWERED)
    assert_refused(explicit, Level.EXPLICIT, "'barrier' does not exist at the explicit level")


@pytest.mark.parametrize(
    ("attrs", "complaint"),
    [
        ({"multicast": False, "aquired": True}, "has no attribute 'aquired'"),
        ({}, "needs the attribute 'multicast'"),
        ({"multicast": "no"}, "cannot have multicast='no'"),
        ({"multicast": False, "by_lanes": True}, "has no attribute 'by_lanes' at the explicit level"),
    ],
)
def test_attributes(explicit, attrs, complaint):
    find(explicit, "copy_in")[0].attrs = attrs
    assert_refused(explicit, Level.EXPLICIT, f"'copy_in' {complaint}")


def test_a_value_used_before_it_is_made(plain):
    find(plain, "for")[0].body.ops.reverse()
    assert_refused(plain, Level.PLAIN, "uses an unseen value")


def test_no_mma_waits(explicit):
    remove(explicit, find(explicit, "mma_wait"))
    assert_refused(explicit, Level.EXPLICIT, "reads the result of an mma that no mma_wait has covered")


def test_waits_that_leave_the_last_mma_running(explicit):
    for wait in find(explicit, "mma_wait"):
        wait.attrs["pending"] = 1
    assert_refused(explicit, Level.EXPLICIT, "reads the result of an mma")


def test_waits_on_one_side_of_a_branch(explicit):
    condition = ir.Const(True, ir.dtypes.bool_)
    for block in [block for op in explicit.body.walk() for block in op.blocks]:
        block.ops = [
            ir.Op("if", [condition], blocks=[ir.Block(ops=[op]), ir.Block()]) if op.name == "mma_wait" else op
            for op in block.ops
        ]
    assert_refused(explicit, Level.EXPLICIT, "reads the result of an mma")
