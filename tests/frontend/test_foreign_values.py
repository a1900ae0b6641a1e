"""Whatever Python object a kernel looks at, by whatever means, is checked at each call or refused."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import gc
import itertools
import math
import operator
import os
import random
import re
import time
import types
import typing
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright import frontend

NUMBER = 1


@pytest.fixture
def builds(monkeypatch):
    built, build = [], frontend.build
    monkeypatch.setattr(frontend, "build", lambda *args: built.append(args[0]) or build(*args))
    return built


def caller(read, box):
    """Runs a kernel that stores `read(box[0], one)`, where `one` is known only at run time."""

    @tw.jit
    def store(out):
        out[0] = read(box[0], out[1])

    def call():
        out = torch.tensor([math.nan, 1], dtype=torch.float64)
        store.on("sim")(out)
        return out[0].item()

    return call


class Thing:
    """Answers every question from its `value`, with code that no kernel inlines."""

    def __init__(self):
        self.value = 1

    def __getattr__(self, name):
        if name != "missing":
            raise AttributeError(name)
        return self.value

    def __len__(self):
        return self.value

    def __bool__(self):
        return self.value == 1

    def __iter__(self):
        yield self.value

    def __contains__(self, item):
        return item == self.value

    def __eq__(self, other):
        return self.value == other

    def __lt__(self, other):
        return self.value < other

    def __radd__(self, other):
        return other + self.value

    def __neg__(self):
        return -self.value

    def __index__(self):
        return self.value

    def __repr__(self):
        return str(self.value)

    @property
    def fresh(self):
        return [types.SimpleNamespace(value=self.value)]

    @property
    def yielded(self):
        yield self.value


class Marked:
    value = 1

    @tw.inline
    def __mul__(self, other):
        return other * self.value * NUMBER

    @tw.inline
    def __getitem__(self, key):
        return key * self.value

    @tw.inline
    def method(self):
        return self.value


class Child(Marked):
    pass


class Pair(typing.NamedTuple):
    first: object
    second: object = 1

    @tw.inline
    def __add__(self, other):
        return (self.first + other) * NUMBER


@dataclasses.dataclass
class Record:
    first: object
    second: object = dataclasses.field(default_factory=lambda: NUMBER)

    @functools.cached_property
    def scaled(self):
        return self.first * NUMBER


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@tw.inline
def scaled(a, b):
    return a * b * NUMBER


def unmarked(x):
    return x * NUMBER


def value(box, patch):
    box[0].value = 2


def number(box, patch):
    patch.setitem(globals(), "NUMBER", 2)


def first(new=2):
    return lambda box, patch: operator.setitem(box[0], 0, new)


def replaced(new):
    return lambda box, patch: operator.setitem(box, 0, new)


def calling(name, *args):
    return lambda box, patch: getattr(box[0], name)(*args) and None


def nothing():
    return None


# How to make an object, how a kernel reads 1 from it, and what changes that to 2.
ROUTES = {
    "a module's mode": (nn.Dropout, lambda x, one: 1 if x.training else 2, calling("eval")),
    "a module's parameter": (
        lambda: nn.Linear(3, 1),
        lambda x, one: 2 if x.bias is None else x.weight.shape[0],
        calling("register_parameter", "bias", None),
    ),
    "a module's method": (
        lambda: nn.Sequential(nn.ReLU()),
        lambda x, one: len(x.children()),
        calling("append", nn.ReLU()),
    ),
    "a ModuleList": (
        lambda: nn.ModuleList([nn.Dropout(0.25)]),
        lambda x, one: sum([4 * layer.p * a for layer, a in zip(x, [one], strict=True)]),
        first(nn.Dropout(0.5)),
    ),
    "a ParameterDict": (
        lambda: nn.ParameterDict({"w": torch.ones(1)}),
        lambda x, one: x["w"].item(),
        lambda box, patch: box[0]["w"].data.add_(1),
    ),
    "a tensor in a tuple": (
        lambda: (torch.ones(2),),
        lambda x, one: float(x[0][1]),
        lambda box, patch: box[0][0].add_(1),
    ),
    "a deque's item": (lambda: collections.deque([1]), lambda x, one: x[0], first()),
    "a deque's sum": (lambda: collections.deque([1]), lambda x, one: sum(x, one - 1), first()),
    "a deque unpacked": (lambda: collections.deque([1]), lambda x, one: max(*x, 0), first()),
    "a deque in a list": (
        lambda: [collections.deque([1])],
        lambda x, one: np.sum(x),
        lambda box, patch: box[0][0].append(1),
    ),
    "a scalar in a deque": (lambda: collections.deque([1]), lambda x, one: 1 if one in x else 2, first()),
    "an array.array": (lambda: array.array("d", [1]), lambda x, one: tw.unroll(x)[0], first()),
    "a bytearray": (lambda: bytearray([1]), lambda x, one: max(x), first()),
    "a memoryview": (lambda: memoryview(bytearray([1])), lambda x, one: x.tolist()[0], first()),
    "an array of objects": (
        lambda: np.array([[1], None], object),
        lambda x, one: x[0][0],
        lambda box, patch: box[0][0].insert(0, 2),
    ),
    "a masked array": (
        lambda: np.ma.array([1, 1], mask=[True, False]),
        lambda x, one: np.sum(x),
        lambda box, patch: setattr(box[0], "mask", False),
    ),
    "an OrderedDict": (
        lambda: collections.OrderedDict({1: 0, 2: 0}),
        lambda x, one: list(x)[0],  # noqa: RUF015
        calling("move_to_end", 1),
    ),
    "a defaultdict": (lambda: collections.defaultdict(int, {0: 1}), lambda x, one: x[0] + x[5], first()),
    "a ChainMap as keywords": (
        lambda: collections.ChainMap({"b": 1}),
        lambda x, one: scaled(one, **x),
        calling("__setitem__", "b", 2),
    ),
    "a dict's view": (
        lambda: types.SimpleNamespace(table=(table := {0: 1}), view=table.values()),
        lambda x, one: sum(x.view),
        lambda box, patch: box[0].table.update({0: 2}),
    ),
    "a set": (lambda: {0}, lambda x, one: len(x), calling("add", 5)),
    "a bound method": (
        lambda: {0: 1}.get,
        lambda x, one: x(0),
        lambda box, _: box[0].__self__.update({0: 2}),
    ),
    "a Fraction": (
        lambda: fractions.Fraction(1, 2),
        lambda x, one: float(x * 2),
        replaced(fractions.Fraction(1)),
    ),
    "an enum": (lambda: Level.LOW, lambda x, one: one * x, replaced(Level.HIGH)),
    "__getattr__": (Thing, lambda x, one: x.missing, value),
    "__len__": (Thing, lambda x, one: len(x), value),
    "__bool__": (Thing, lambda x, one: 1 if x else 2, value),
    "__bool__ in a filter": (Thing, lambda x, one: 2 - len([0 for _ in (0,) if x]), value),
    "__iter__": (Thing, lambda x, one: sum([a * one for a in x]), value),
    "__contains__": (Thing, lambda x, one: 1 if 1 in x else 2, value),
    "__eq__": (Thing, lambda x, one: 1 if [x] == [1] else 2, value),
    "__lt__": (Thing, lambda x, one: 1 if x < 2 else 2, value),
    "__radd__": (Thing, lambda x, one: 0 + x, value),
    "__neg__": (Thing, lambda x, one: abs(-x), value),
    "__index__": (Thing, lambda x, one: (0, 1, 2)[x], value),
    "an f-string": (Thing, lambda x, one: int(f"{x}"), value),
    "an f-string's conversion": (Thing, lambda x, one: int(f"{x!r}"), value),
    "str.format": (Thing, lambda x, one: int("{0.value}".format(x)), value),  # noqa: UP030, UP032
    "attrgetter": (Thing, lambda x, one: operator.attrgetter("value")(x), value),
    "a property that makes objects": (Thing, lambda x, one: x.fresh[0].value, value),
    "a property that yields": (Thing, lambda x, one: sum(x.yielded), value),
    "an object's class": (Marked, lambda x, one: 1 + isinstance(x, Child), replaced(Child())),
    "a class attribute": (Child, lambda x, one: x.value, lambda _, patch: patch.setattr(Marked, "value", 2)),
    "an override": (
        Child,
        lambda x, one: x.method(),
        lambda _, patch: patch.setattr(Child, "method", tw.inline(lambda self: 2), raising=False),
    ),
    "a marked operator": (Marked, lambda x, one: x * one, number),
    "a marked subscript": (Marked, lambda x, one: x[one], value),
    "an operator that is replaced": (
        Marked,
        lambda x, one: x * one,
        lambda _, patch: patch.setattr(Marked, "__mul__", tw.inline(lambda self, other: 2)),
    ),
    "a record's operator": (nothing, lambda x, one: Pair(one) + 0, number),
    "a record's default": (
        nothing,
        lambda x, one: Pair(one).second,
        lambda _, patch: patch.setattr(Pair.__new__, "__defaults__", (2,)),
    ),
    "a record's factory": (nothing, lambda x, one: Record(one).second, number),
    "a constant record's factory": (nothing, lambda x, one: Record(0).second, number),
    "a record's cached property": (nothing, lambda x, one: Record(one, 0).scaled, number),
    "an object in a record": (Thing, lambda x, one: Pair(x).first.value, value),
    "a helper as a callback": (nothing, lambda x, one: itertools.accumulate([one, one], scaled)[1], number),
    "a function as a callback": (nothing, lambda x, one: itertools.starmap(unmarked, [[1]])[0], number),
    "a partial's keywords": (
        lambda: functools.partial(scaled, b=1),
        lambda x, one: x(one),
        lambda box, patch: box[0].keywords.update(b=2),
    ),
    "a helper's attribute": (
        lambda: tw.inline(unmarked),
        lambda x, one: getattr(x, "value", 1),
        value,
    ),
    "two objects that become one": (
        lambda: [Marked(), Marked()],
        lambda x, one: 1 + (x[0] is x[1]),
        lambda box, patch: first(box[0][1])(box, patch),
    ),
    "one object that becomes two": (
        lambda: [Marked()] * 2,
        lambda x, one: 2 - (x[0] is x[1]),
        first(Marked()),
    ),
    "a library that is swapped": (lambda: math, lambda x, one: 1 + hasattr(x, "zeros"), replaced(np)),
    "the environment": (
        nothing,
        lambda x, one: 1 + ("TILEWRIGHT_SAMPLE" in os.environ),
        lambda _, patch: patch.setenv("TILEWRIGHT_SAMPLE", "1"),
    ),
    "a setting of torch": (
        nothing,
        lambda x, one: 2 - torch.backends.mkldnn.enabled,
        lambda _, patch: patch.setattr(torch.backends.mkldnn, "enabled", False),
    ),
    "a number in NumPy": (
        nothing,
        lambda x, one: int(np.e) - 1,
        lambda _, patch: patch.setattr(np, "e", 3.0),
    ),
}


@pytest.mark.parametrize("name", ROUTES)
def test_a_change_is_noticed_and_nothing_else_builds(name, monkeypatch, builds):
    make, read, change = ROUTES[name]
    call = caller(read, box := [make()])
    assert call() == call() == 1
    builds.clear()
    assert call() == call() == 1 and not builds
    change(box, monkeypatch)
    assert call() == 2


def test_the_state_of_a_library_is_asked_for_again(builds):
    call = caller(lambda x, one: torch.get_default_dtype().itemsize + torch.tensor(0.1).item(), [None])
    assert call() == call() == 4 + float(np.float32(0.1)) and len(builds) == 1
    torch.set_default_dtype(torch.float64)
    try:
        assert call() == 8.1
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_clock_is_read_again():
    start = datetime.datetime.now()
    call = caller(lambda x, one: (datetime.datetime.now() - start).microseconds, [None])
    assert call() != call()


@pytest.mark.parametrize(
    "read",
    [
        lambda x, one: np.log2(np.prod(np.arange(1, 3))) * math.sqrt(len(x)),
        lambda x, one: np.hanning(3)[1] * np.linalg.inv(np.eye(2))[0, 0] * (np.iinfo("int8").max - 126),
        lambda x, one: torch.stack([torch.ones(()), torch.zeros(())]).sum().item(),
        lambda x, one: float(decimal.Decimal(1)) * types.SimpleNamespace(a=one).a,
        lambda x, one: collections.OrderedDict(a=one)["a"] * operator.itemgetter(0)((one, x)),
        lambda x, one: sorted([Pair(one, 2), Pair(0, 3)], key=operator.attrgetter("second"))[0].first,
        lambda x, one: [(x, one), (x, 0)][0][1] * len((*(x, one), x)[:1]) * hasattr(one, "dtype"),
    ],
)
def test_what_python_computes_from_constants_builds_once(read, builds):
    call = caller(read, [collections.deque([0])])
    assert call() == call() == call() == 1 and len(builds) == 1


class Unmarked(typing.NamedTuple):
    first: object

    def __mul__(self, other):
        return other * NUMBER


@dataclasses.dataclass
class Guessing:
    first: object

    def __getattr__(self, name):
        return NUMBER


@pytest.mark.parametrize(
    ("outside", "read", "message"),
    [
        (None, lambda x, one: np.random.rand(), "numpy's 'rand', which draws random"),
        (np.random.default_rng(0), lambda x, one: x.normal(), "numpy's 'normal', which draws random"),
        (None, lambda x, one: sum(map(np.random.randint, [2])), "draws random"),
        (None, lambda x, one: torch.randint(2, ()).item(), "torch's 'randint', which draws random"),
        (None, lambda x, one: torch.empty(()).uniform_().item(), "draws random"),
        (torch.ones(()), lambda x, one: x.add_(1).item(), "'add_', which changes a tensor"),
        (nn.Linear(1, 1), lambda x, one: x.bias.zero_().item(), "'zero_', which changes a tensor"),
        (None, lambda x, one: random.random(), "cannot call 'random'"),
        (None, lambda x, one: time.time(), "cannot call 'time'"),
        (functools.cache(unmarked), lambda x, one: x(1), "cannot call 'unmarked'"),
        (functools.wraps(tw.exp)(lambda a: a), lambda x, one: x(one), "'exp' cannot take a kernel's values"),
        (iter([1]), lambda x, one: sum(x), "'box' is an iterator"),
        (iter([1]), lambda x, one: sum([a for a, _ in zip(x, [one], strict=True)]), "is an iterator"),
        (iter([1]).__next__, lambda x, one: x(), "is an iterator"),
        (torch.ones(()), lambda x, one: one * x, "'box' is a tensor from outside.*argument"),
        (torch.ones(()), lambda x, one: x, "tensor from outside"),
        (nn.Linear(1, 1), lambda x, one: tw.exp(x.weight), "'weight' is a tensor from outside"),
        (Unmarked(1), lambda x, one: x * one, "Unmarked cannot meet a kernel's values.*tw.inline"),
        (None, lambda x, one: Unmarked(one) * 1, "Unmarked cannot meet"),
        (Thing(), lambda x, one: (0, one)[x], "Thing cannot meet"),
        (Thing(), lambda x, one: max([0, 1], key=lambda i: x), "Thing cannot meet"),
        (None, lambda x, one: Guessing(one).other, "cannot call 'Guessing.__getattr__'"),
        (None, lambda x, one: itertools.starmap(unmarked, [[one]])[0], "cannot call 'unmarked'"),
    ],
)
def test_what_cannot_be_checked_is_refused(outside, read, message):
    with pytest.raises(tw.CompileError) as caught:
        caller(read, [outside])()
    assert re.search(message, f"{caught.value.message} {caught.value.hint}")


@pytest.mark.parametrize(
    ("outside", "change"),
    [
        ([1, 2], lambda x: list.pop(x)),
        ([1, 2], lambda x: operator.iadd(x, [3])),
        ([[1, 2]], lambda x: sum(map(list.pop, x))),
        ({1: 2}, lambda x: x.__delitem__(1)),
        ({1}, lambda x: set.add(x, 2)),
        (collections.deque([1]), lambda x: operator.delitem(x, 0)),
        (np.ones(2), lambda x: np.add(x, 1, out=x)),
        (np.ones(2), lambda x: np.add(1, 1, out=(x[1:],))),
        (np.ones(2), lambda x: x.fill(3)),
        (torch.ones(2), lambda x: torch.add(x, 1, out=x)),
        (torch.ones(2), lambda x: operator.iadd(x, 1)),
    ],
)
def test_a_change_to_an_outside_object_is_refused(outside, change):
    before = repr(outside)
    with pytest.raises(tw.CompileError, match=r"can be changed only|changes a tensor"):
        caller(lambda x, one: [change(x), one][1], [outside])()
    assert repr(outside) == before


def test_a_kernel_may_change_its_own_objects():
    assert caller(lambda x, one: list.pop(list(x)) + np.add(x, 1, out=np.zeros(2))[0], [[1, 2]])() == 4


def test_the_flat_view_of_an_array():
    call = caller(lambda x, one: x.flat[1] + sum(x.flat), [table := np.array([[1.0, 2], [3, 4]]).T])
    assert call() == 13
    table[0, 1] = 5
    assert call() == 17


def test_equal_constants_with_other_texts_do_not_share_code():
    texts, read = ["1.0", "1.000", "1.0"], lambda x: len(str(x))
    assert [answer(decimal.Decimal(text), read) for text in texts] == [3, 5, 3]


@tw.jit
def undo_dropout(x, out, *, layer):
    out[:] = x[:] / (1 - layer.p) if layer.training else x[:]


def test_a_module_as_a_constant(target):
    layer, x, out = nn.Dropout(0.5), torch.randn(5), torch.full((5,), math.nan)
    for is_training in (True, True, False, False, True):
        target.run(undo_dropout, x, out, layer=layer.train(is_training))
        assert torch.equal(out, x * (1 + is_training))


def test_a_constant_is_not_confused_with_the_global_that_it_once_was():
    box = [layer := Marked()]

    @tw.jit
    def kernel(out, *, layer):
        out[0] = box[0].value + 10 * layer.value

    kernel.on("sim")(out := np.zeros(1), layer=layer)
    box[0], layer.value = Marked(), 2
    kernel.on("sim")(out, layer=layer)
    assert out[0] == 21


@dataclasses.dataclass
class Named:
    name: str = ""


class AllEqual:
    __slots__ = ("extra",)

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


class Tagged(tuple):
    pass


@pytest.mark.parametrize("kind", [Named, AllEqual, Tagged])
def test_equal_constants_may_differ_in_an_attribute(kind, builds):
    @tw.jit
    def kernel(out, *, setting):
        out[0] = setting.extra[0]

    for extra in ([1], [2], [1], np.array([3]), np.array([4])):
        setting, out = kind(), torch.zeros(1)
        setting.extra = extra
        kernel.on("sim")(out, setting=setting)
        assert out.item() == extra[0]
    assert len(builds) == 4


@tw.jit
def store_answer(out, *, setting, read):
    out[0] = read(setting)


def answer(setting, read):
    store_answer.on("sim")(out := torch.full((1,), math.nan), setting=setting, read=read)
    return out.item()


@pytest.mark.parametrize(
    ("held", "bind", "read"),
    [
        ([1], lambda x: functools.partial(lambda a: a[0], x), lambda f: f()),
        (np.ones(1), lambda x: functools.partial(lambda a: a[0], a=x), lambda f: f()),
        ({0: 1}, lambda x: Pair(functools.partial(lambda a: a[0], x), 0), lambda f: f.first()),
        ({0: 1}, lambda x: x.get, lambda f: f(0)),
        ({0: 1}, lambda x: x.values(), lambda f: sum(f)),
    ],
)
def test_a_constant_that_is_bound_to_a_container(held, bind, read, builds):
    setting = bind(held)
    assert answer(setting, read) == answer(setting, read) == 1
    held[0] = 2
    assert answer(setting, read) == 2 and len(builds) == 2


def test_equal_ranges_may_differ_in_their_ends():
    ranges, read = (range(0, 4, 2), range(0, 3, 2)), lambda x: x.stop
    assert [answer(x, read) for x in ranges] == [4, 3]


def test_a_dict_whose_attributes_are_its_items():
    class Config(dict):
        __getattr__ = dict.__getitem__

    assert [answer(Config(scale=n), lambda x: x.scale) for n in (1, 2, 1)] == [1, 2, 1]


def test_a_weak_proxy_is_no_iterator():
    layer = nn.Dropout(0.5)
    call = caller(lambda x, one: x.p, [weakref.proxy(layer)])
    assert call() == 0.5
    layer.p = 0.25
    assert call() == 0.25


def test_an_object_that_was_read_is_not_kept_alive(builds):
    call = caller(lambda x, one: x.in_features, box := [nn.Linear(1, 1)])
    assert call() == 1
    old, box[0] = weakref.ref(box[0]), nn.Linear(1, 2)
    gc.collect()
    assert old() is None and call() == 1 and len(builds) == 1


def test_a_list_that_holds_itself():
    call = caller(lambda x, one: x[0], [items := [1]])
    items.append(items)
    assert call() == 1
    items[0] = 2
    assert call() == 2
