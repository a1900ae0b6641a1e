import importlib
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tilewright as tw
from tilewright.harness import Case, Input, Mismatch, Output, allclose, validate, validation

STORED = Path(__file__).parent / "golden_v1"
OFFSET = 0


@tw.jit
def scale(x, factor, out, *, error=0):
    for i in tw.parallel(x.shape[0], 4):
        out[i] = x[i].astype(tw.float32) * factor + error


# The stored file holds a digest of these two functions' text.
def shifted(x):
    return x + OFFSET


def golden(x, factor):
    return shifted(x * factor)


def scaling(**changes):
    return Case(scale, {"x": Input((6,), torch.bfloat16), "factor": 3, "out": Output((6,))} | changes, golden)


@pytest.fixture
def saved(tmp_path):
    validate(scaling(), save_golden=tmp_path / "new" / "folder")
    return tmp_path / "new" / "folder"


def test_a_stored_file_of_version_1_replays():
    checked = validate(scaling(), golden=STORED)
    assert checked.outputs["out"].tolist() == [
        -6.0,
        -3.140625,
        0.591796875,
        -2.0859375,
        -0.21240234375,
        -6.5625,
    ]


def test_a_replay_computes_nothing_and_still_judges(saved, monkeypatch):
    fresh = validate(scaling())
    monkeypatch.delattr(validation, "make_inputs")
    monkeypatch.delattr(validation, "golden_outputs")
    replayed = validate(scaling(out=Output((6,), compare=allclose())), golden=saved)
    assert torch.equal(replayed.outputs["out"], fresh.outputs["out"])
    with pytest.raises(Mismatch):
        validate(replace(scaling(), constants={"error": 1}), golden=saved)


@pytest.mark.parametrize(
    ("case", "part"),
    [
        (scaling(factor=4), "argument 'factor'"),
        (scaling(x=Input((6,), torch.float16)), "argument 'x'"),
        (scaling(out=Output((7,))), "argument 'out'"),
        (scaling(x=Input((6,), torch.bfloat16, init=torch.rand)), "the initialiser of 'x'"),
        (replace(scaling(), seed=1), "the seed"),
        (replace(scaling(), golden=torch.mul), "the golden function"),
    ],
)
def test_stale_data_is_refused(saved, case, part):
    with pytest.raises(tw.ArgumentError, match=f"is stale: {part} changed"):
        validate(case, golden=saved)


def test_a_global_that_a_helper_reads_makes_it_stale(saved, monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 1)
    with pytest.raises(tw.ArgumentError, match="the golden function changed"):
        validate(scaling(), golden=saved)


def test_editing_the_kernel_or_a_comment_leaves_it_fresh(tmp_path):
    source = (Path(__file__).parents[2] / "examples/intermediate/softmax.py").read_text()

    def edited(name, *changes):
        text = source
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / name).write_text(text)
        return runpy.run_path(str(tmp_path / name))["case"](False)

    validate(edited("a.py"), save_golden=tmp_path)
    harmless = ("[0], 4)", "[0], 8)"), ("softmax(1),", "softmax( 1 ), flops=1,  # rows")
    validate(edited("b.py", *harmless), golden=tmp_path)
    with pytest.raises(tw.ArgumentError, match="the golden function changed"):
        validate(edited("c.py", ("softmax(1)", "softmax(0)")), golden=tmp_path)


@pytest.mark.parametrize("kind", [int, torch.tensor, lambda x: torch.tensor(x).numpy()])
def test_a_captured_value_makes_it_stale(tmp_path, kind):
    def capturing(offset):
        return replace(scaling(), golden=lambda x, factor: x * factor + int(offset))

    validate(capturing(kind(0)), save_golden=tmp_path)
    validate(capturing(kind(0)), golden=tmp_path)
    with pytest.raises(tw.ArgumentError, match="the golden function changed"):
        validate(capturing(kind(1)), golden=tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-3], "is damaged"),
        (lambda data: b"", "is damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum does not match"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "format version 2"),
        (lambda data: safetensors.torch.save({"x": torch.ones(1)}), "is not a golden file"),
    ],
)
def test_a_bad_file_is_refused(saved, damage, message):
    (path,) = saved.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tw.ArgumentError, match=message):
        validate(scaling(), golden=saved)


def test_bad_folders_are_named(saved):
    with pytest.raises(tw.ArgumentError, match="there is no golden file"):
        validate(scaling(), golden=saved / "absent")
    with pytest.raises(tw.ArgumentError, match="cannot write"):
        validate(scaling(), save_golden=saved / "scale.safetensors")


def test_a_name_cannot_leave_the_folder(tmp_path):
    validate(replace(scaling(), name="../a b"), save_golden=tmp_path / "in")
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")] == [
        "in/_a_b.safetensors"
    ]


HELPERS = """
import collections, dataclasses, functools, types
import torch

OFFSET = 0
QUEUE, SPACE, CACHE = collections.deque([0]), types.SimpleNamespace(offset=0, unread=0), {}
LAYER = torch.nn.Threshold(-1e9, 1.5)

def inner(x):
    return x + 0.0

class Lazy:
    def __call__(self, x):
        return x * 1.0

def outer(x):
    CACHE[len(CACHE)] = x
    x = CACHE.setdefault("lazy", Lazy())(x)
    return inner(x) + OFFSET + sum(QUEUE) + SPACE.offset

def unused(x):
    return x + 7

class Base(torch.nn.Module):
    gain = 1

    def forward(self, x):
        return LAYER(self.step(x)) * self.gain + self.bias

    @staticmethod
    def step(x):
        return x - 0

class Model(Base):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(1))

MODEL = Model()

@functools.cache
def cached():
    return 0 * 1

def ones(shape):
    return torch.ones(shape)
"""


@pytest.fixture
def through_module(tmp_path, monkeypatch):
    """Makes a case whose functions are in a module of this text, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def make(text):
        (tmp_path / "golden_helpers.py").write_text(text)
        sys.modules.pop("golden_helpers", None)
        helpers = importlib.import_module("golden_helpers")

        def golden(x, factor):
            from golden_helpers import cached

            return helpers.MODEL(helpers.outer(x * factor)) + cached()

        return replace(scaling(x=Input((6,), init=lambda shape: helpers.ones(shape))), golden=golden)

    yield make
    del sys.modules["golden_helpers"]


@pytest.mark.parametrize(
    ("old", "new", "path"),
    [
        ("x + 0.0", "x + 1.0", "inner"),
        ("x * 1.0", "x * 2.0", "Lazy.__call__"),
        ("OFFSET = 0", "OFFSET = 1", "OFFSET"),
        ("deque([0])", "deque([1])", "QUEUE"),
        ("offset=0", "offset=1", "SPACE.offset"),
        ("gain = 1", "gain = 2", "Model.gain"),
        ("x - 0", "x - 1", "Base.step"),
        ("zeros(1)", "zeros(1, 1)", "MODEL._parameters"),
        ("1.5", "2.5", "LAYER.value"),
        ("0 * 1", "1 * 1", "cached"),
        ("torch.ones(shape)", "torch.rand(shape)", "ones"),
    ],
)
def test_a_change_behind_a_module_makes_it_stale(through_module, tmp_path, old, new, path):
    validate(through_module(HELPERS), save_golden=tmp_path)
    with pytest.raises(tw.ArgumentError, match=rf"is stale: .*\b{path}\b"):
        validate(through_module(HELPERS.replace(old, new)), golden=tmp_path)


WRAPPED = {
    "a scripted function": "@torch.jit.script\ndef inner(x):\n    return x + @@",
    "a custom operator": """
@torch.library.custom_op("golden::inner", mutates_args=())
def inner(x: torch.Tensor) -> torch.Tensor:
    return x + @@""",
    "a vectorised function": "add = np.vectorize(lambda x: x + @@)\ninner = lambda x: torch.tensor(add(x))",
    "an overload": "inner = functools.singledispatch(abs)\ninner.register(torch.Tensor, lambda x: x + @@)",
    "a hook": "inner = torch.nn.Identity()\ninner.register_forward_hook(lambda m, i, x: x + @@)",
    "a distribution": "NORMAL = torch.distributions.Normal(@@, 1.0)\ninner = lambda x: x + NORMAL.mean",
    "a default": "P = collections.namedtuple('P', 'a', defaults=[@@])\ninner = lambda x: x + P()[0]",
    "an enum's members": "E = enum.IntEnum('E', {'A': int(@@)})\ninner = lambda x: x + sum(E)",
    "a read-only dict": "D = types.MappingProxyType({0: @@})\ninner = lambda x: x + D[0]",
    "a chain of dicts": "D = collections.ChainMap({0: @@})\ninner = lambda x: x + D[0]",
    "vars": "S = types.SimpleNamespace(k=@@)\ninner = lambda x: x + sum(vars(S).values())",
    "a __dict__": "S = Lazy()\nS._k = @@\ninner = lambda x: x + sum(S.__dict__.values())",
    "a computed name": "class S:\n    k1 = @@\ninner = lambda x: x + getattr(S, f'k{x.ndim}')",
    "a partial method": """
class Adder:
    add = functools.partialmethod(lambda self, k, x: x + k, @@)
inner = lambda x: Adder().add(x)""",
    "a partial method's keyword": """
class Adder:
    __call__ = functools.partialmethod(lambda self, x, k: x + k, k=@@)
inner = Adder()""",
    "a private attribute": """
class Adder:
    __k = @@

    def __call__(self, x):
        return x + self.__k
inner = Adder()""",
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("kind", WRAPPED)
def test_a_change_behind_a_librarys_object_makes_it_stale(through_module, tmp_path, kind):
    text = f"{HELPERS}\nimport enum, numpy as np\n{WRAPPED[kind]}\n"
    validate(through_module(text.replace("@@", "0.0")), save_golden=tmp_path)
    validate(through_module(text.replace("@@", "0.0")), golden=tmp_path)
    with pytest.raises(tw.ArgumentError, match="is stale"):
        validate(through_module(text.replace("@@", "10.0")), golden=tmp_path)


def test_what_is_not_read_or_is_only_a_cache_leaves_it_fresh(through_module, tmp_path):
    saved = validate(case := through_module(HELPERS), save_golden=tmp_path)
    edited = "# A comment\n" + HELPERS.replace("x + 7", "x + 8").replace("unread=0", "unread=1")
    for replayed in (validate(case, golden=tmp_path), validate(through_module(edited), golden=tmp_path)):
        assert torch.equal(replayed.outputs["out"], saved.outputs["out"])


def test_data_is_not_saved_under_text_that_did_not_make_it(through_module, tmp_path):
    case = through_module(HELPERS)
    (tmp_path / "golden_helpers.py").write_text(HELPERS.replace("x + 0.0", "x + 10.0"))
    with pytest.raises(tw.Error, match="'inner' was edited"):
        validate(case, save_golden=tmp_path)
