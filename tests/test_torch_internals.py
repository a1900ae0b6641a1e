"""A torch that lacks one of the private names makes calls slower, and breaks nothing."""

import re
from pathlib import Path

import pytest
import torch

import tilewright as tw
from runtime.samples import output_of, start_python
from tilewright import torch_internals

PACKAGE = Path(tw.__file__).parent
SOURCE = (PACKAGE / "torch_internals.py").read_text()
NAMES = [
    name.format(device=torch.device("cpu"))
    for name in re.findall(r'_(?:private|required)\(f?"(.*?)"', SOURCE)
]


def test_no_other_module_has_a_private_name():
    private = re.compile(
        r"(?<![\w\"])(torch|forward_ad|profiler)(\.\w+)*\._[A-Za-z]|(?<!self)\._(is_view|schema|base|version)\b"
    )
    # The benchmarks time some of torch's private operators, as baselines.
    paths = [path for path in PACKAGE.rglob("*.py") if "bench" not in path.relative_to(PACKAGE).parts]
    assert [path.name for path in paths if private.search(path.read_text())] == ["torch_internals.py"]


def test_a_name_without_a_stand_in_fails_only_when_it_is_used():
    absent = torch_internals._required("_C.absent", "a window")
    with pytest.raises(tw.Error, match=r"a window needs torch\._C\.absent, which torch \d"):
        absent()


@pytest.mark.parametrize("name", NAMES)
def test_this_torch_has_each_name(name):
    if "_cuda_" in name and not torch.backends.cuda.is_built():
        pytest.skip("only CUDA builds have it")
    assert torch_internals._private(name) is not None


# Torch itself needs these names, so each is hidden only from our look-up, in a fork of one process.
SCRIPT = """
    import operator, os, sys, traceback, warnings
    import torch, torch._dynamo
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx
    import pytest
    import tilewright as tw
    from runtime.samples import scale

    def use():
        from tilewright import ops, torch_internals

        def doubled(x: torch.Tensor) -> torch.Tensor:
            scale(x, out := torch.empty_like(x))
            return out

        pure = ops.custom_op("tests::doubled", pure=True)(doubled)
        for n in (8, 8, 8, 8, 8, 12, 16, 20, 24, 28):
            x, out = torch.randn(n), torch.empty(n)
            scale(x, out)
            assert out._version and torch.equal(out, 2 * x) and torch.equal(pure(x), 2 * x)
            with ops.strict():
                assert torch.equal(ops.relu(x), x.relu())
                ops.relu(x.requires_grad_()).sum().backward()
            assert torch.equal(x.grad, (x > 0).float())
        x = x.detach()
        torch_internals.foreach_copy([out], [x])
        torch_internals.set_deterministic(True, warn_only=True)
        assert torch.equal(out, x) and torch.empty(4).isnan().all()
        with pytest.raises(tw.Error, match="custom_op"):
            make_fx(doubled)(x)
        with warnings.catch_warnings(action="ignore"):
            assert torch.equal(torch.func.grad(lambda x: ops.relu(x).sum())(x), (x > 0).float())
            with forward_ad.dual_level():
                dual = ops.relu(forward_ad.make_dual(x, x))
                assert torch.equal(forward_ad.unpack_dual(dual).tangent, x.relu())

    def hiding(hidden, attrgetter=operator.attrgetter):
        def getter(path):
            found.add(path)
            return attrgetter("absent" if path == hidden else path)
        return getter

    torch.set_num_threads(1)
    for name in os.environ["NAMES"].split():
        if not (child := os.fork()):
            found, operator.attrgetter = set(), hiding(name)
            try:
                use()
                assert name in found
            except BaseException:
                print(name, traceback.format_exc(), flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    print("done")
"""


@pytest.mark.long
def test_calls_work_without_any_one_of_them(tmp_path):
    assert len(NAMES) > 15
    assert output_of(start_python(SCRIPT, tmp_path, NAMES=" ".join(NAMES))) == "done"
