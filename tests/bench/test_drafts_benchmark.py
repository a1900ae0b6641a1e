import functools
import json

import pytest
import torch

import tilewright as tw
from tilewright import cli, harness
from tilewright.bench import drafts
from tilewright.bench.drafts.draft import as_tuple, verify
from tilewright.harness.compare import relative_error
from tilewright.runtime import hooks, jit

every_case = pytest.mark.parametrize("name", drafts.CASES)


def small(name):
    torch.manual_seed(0)
    draft = drafts.CASES[name]("cpu", True)
    return draft, draft.make_inputs()


@every_case
@pytest.mark.parametrize("where", ["cpu", "sim:sm_90a", "sim:sm_80"])
def test_the_small_case_is_right(name, where):
    with hooks.intercept(lambda kernel, args, kwargs: jit.resolve(kernel.on(where), args, kwargs).run()):
        assert verify(*small(name)).failure is None


@every_case
def test_the_peer_computes_the_same_function_in_one_graph(name):
    draft, inputs = small(name)
    torch.compiler.reset()
    peer = torch.compile(draft.peer, backend="eager", fullgraph=True) if draft.compile_peer else draft.peer
    for out, expected in zip(as_tuple(peer(*inputs)), as_tuple(draft.reference(*inputs)), strict=True):
        if draft.is_random:
            assert abs(out.count_nonzero() / expected.count_nonzero() - 1) < 0.02
            out, expected = out * (expected != 0), expected * (out != 0)
        assert out.shape == expected.shape and relative_error(out, expected) < 0.02


@every_case
def test_kernels_that_write_nothing_fail(name):
    with hooks.intercept(lambda *call: None):
        assert verify(*small(name)).failure


@every_case
def test_a_last_result_that_is_a_tenth_too_large_fails(name):
    draft, inputs = small(name)
    *others, last = (x.float() for x in as_tuple(draft.reference(*inputs)))
    assert verify(draft._replace(ours=lambda *_: (*others, last)), inputs).failure is None
    assert verify(draft._replace(ours=lambda *_: (*others, last * 1.1)), inputs).failure


@every_case
def test_the_full_size_compiles_for_hopper(name):
    draft, built = drafts.CASES[name]("meta", False), []
    with hooks.intercept(lambda kernel, args, kwargs: built.append(kernel.compile(*args, **kwargs))):
        draft.ours(lambda x: x, *draft.make_inputs())
    assert built and all(".target sm_90a" in x.ptx for x in built)


def test_a_refused_draft_fails_and_is_not_timed():
    def refuse(*call):
        raise tw.CompileError("no room")

    with hooks.intercept(refuse):
        (result,) = drafts.run(["bias_gradient"], rounds=1, device="cpu").results
    assert "no room" in result.failure and result.timing is None


@pytest.mark.parametrize(("eager", "compiled"), [(3.0, 8.0), (8.0, 3.0)])
def test_the_best_peer_is_the_faster(eager, compiled, monkeypatch):
    times = {"eager": eager, "compiled": compiled, "bias_gradient": 2.0}

    def timer(functions, input_sets, rounds):
        return {name: harness.Timing(times[name], 0) for name in functions}

    monkeypatch.setattr(drafts, "time_verified", functools.partial(drafts.time_verified, timer=timer))
    assert drafts.race("bias_gradient", True, 1, "cpu").ratios["best"] == 1.5
    assert drafts.race("bias_gradient", False, 1, "cpu").ratios == {"eager": eager / 2}


def test_the_command(tmp_path):
    with pytest.raises(SystemExit) as ended:
        cli.main(
            ["bench", "drafts", "--cpu", "--case=adamw", "--rounds=1", f"--json={tmp_path / 'out.json'}"]
        )
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert ended.value.code == 0 and row["kernel"] == "adamw" and row["ratios"]["eager"] > 0
