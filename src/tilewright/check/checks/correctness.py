"""Compares outputs on the problem's inputs, and on others of every sign and scale."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tilewright.check import coverage, judging, tolerance
from tilewright.check.pair import Pair, listed
from tilewright.check.processes import WorkerError
from tilewright.check.recipes import Recipe
from tilewright.check.results import CannotTell, CheckResult, Part, Wrong
from tilewright.workers import Message

# Powers of two change no digit. At 128, exp() overflows unless the maximum is subtracted.
_SCALES = {"small": 1 / 16, "large": 8.0, "huge": 128.0}
# For outputs that are mostly zero so far: positive inputs of one size, and how far they spread around it.
# Near 1, a running product neither underflows nor overflows.
_PROBES = {"near 0": (2**-12, 0.5), "near 1": (1, 2**-9), "near 128": (128, 0.5), "near 16384": (16384, 0.5)}
# Weights of our own making can amplify rounding errors. Work that was left out shows as a larger error.
_SKIPPED_WORK = 0.05
_UNSURE = "frozen, partly constant, negated, or not in the candidate by that name and shape"


def run(pair: Pair, result: CheckResult, parts: Sequence[str]) -> None:
    _Trials(pair, result.parts).run()
    result.detail = f"{sum(part.status == 'pass' for part in result.parts)} trials"


def require(pair: Pair) -> None:
    """For checks whose own findings mean nothing for a wrong candidate."""
    if not pair.is_correct:
        parts: list[Part] = []
        _Trials(pair, parts).run()
        pair.omitted |= {part.name: part.detail for part in parts if part.status == "not run"}


def _scaled(signed: list[str], scale: float, names: list[str]) -> Recipe:
    return Recipe(signed=signed, scale=scale, scaled=names)


class _Trials:
    def __init__(self, pair: Pair, parts: list[Part]) -> None:
        self._pair, self._parts = pair, parts
        self._first: dict[str, str] | None = None  # the structure of the first outputs
        self._first_profile: Message = {}
        self._inputs_matter = False
        self._nonfinite = 0
        self._coverage = coverage.Coverage()
        self._doubts: list[str] = []  # they wait until no trial has found a fault

    def run(self) -> None:
        pair = self._pair
        pair.open()
        self._given("given", [Recipe()], moved=True)
        self._given("refilled", [Recipe(draw=1)])
        if pair.traits.state:
            self._given("with state", [Recipe(draw=1), Recipe()], carried=True)
        signed = self._vary("signed", lambda names: Recipe(signed=names))
        self._vary("negative", lambda names: Recipe(draw=1, negative=names))
        for label, scale in _SCALES.items():
            self._vary(label, partial(_scaled, signed, scale))
        for label, (scale, spread) in _PROBES.items():
            if (names := pair.traits.continuous) and self._coverage.has_gaps():
                self._try(label, Recipe(near_one=names, spread=spread, scale=scale, scaled=names))
        pair.reference.ask("drop", slot="first")
        if not self._inputs_matter:
            raise CannotTell("the reference gives the same outputs for all inputs, so a constant would pass")
        if pair.traits.constants:
            self._other_weights()
        if doubt := next(iter(self._doubts), None) or self._coverage.doubt():
            raise CannotTell(doubt)
        pair.is_correct = True

    def _other_weights(self) -> None:
        pair, constants = self._pair, self._pair.traits.constants
        negated: list[str] = []
        try:
            first = pair.vary_constants()
            if fixed := [x for x in constants if x not in pair.varied_constants]:
                self._doubts.append(f"with other values of {listed(fixed)} the reference gives NaN or raises")
            if pair.varied_constants:
                self._with_weights("other weights")
            shut = first["shut"]
            if pair.is_open and (negated := first["one_sided"]):
                second = pair.vary_constants(negated)
                self._with_weights("negated weights")
                shut = [x for x in shut if x in second["shut"]]
            if names := listed(sorted({path for path, _ in shut})):
                self._doubts.append(f"no value that was tried for {names} opens its gate")
        except (Wrong, CannotTell, WorkerError) as error:
            paths = pair.varied_constants or list(constants)
            unsure = [x for x in paths if constants[x] or x in negated or not pair.is_matched(x)]
            if isinstance(error, Wrong) and error.error > _SKIPPED_WORK and not unsure:
                raise Wrong(f"right only for the initial values of {listed(paths)}: {error}") from None
            if isinstance(error, WorkerError) and error.role == "candidate" and not unsure:
                raise
            if self._parts[-1].status == "fail":
                self._parts[-1].status = "inconclusive"
            why = f" {listed(unsure)} ({_UNSURE})" if unsure else ""
            self._doubts.append(f"it is not shown to follow the weights{why}; with others, {error}")
        finally:
            pair.close()

    def _with_weights(self, label: str) -> None:
        pair = self._pair
        self._judge(label, pair.call(pair.reference, Recipe()), [Recipe()])
        if recipe := pair.varied:
            with self._if_possible(label := f"{label} and inputs"):  # they may leave the weights' domain
                self._judge(label, pair.call(pair.reference, recipe), [recipe])

    def _given(self, label: str, recipes: list[Recipe], **options: bool) -> None:
        pair = self._pair
        truth = pair.call(pair.reference, recipes[-1], **options)
        self._nonfinite = max(self._nonfinite, self._count_nonfinite())
        self._judge(label, truth, recipes, **options)

    def _vary(self, label: str, recipe_for: Callable[[list[str]], Recipe]) -> list[str]:
        """Varies all inputs, or if the reference cannot take that, each that it can. Gives those."""
        names = self._pair.traits.continuous
        if not names or self._try(label, recipe_for(names)):
            return names
        return [name for name in names if len(names) > 1 and self._try(f"{label} {name}", recipe_for([name]))]

    def _try(self, label: str, recipe: Recipe) -> bool:
        """Gives whether the reference could take these inputs."""
        pair, can_take = self._pair, False
        try:
            with self._if_possible(label):
                truth = pair.call(pair.reference, recipe, moved=True)
                can_take = self._count_nonfinite() <= self._nonfinite
                if not recipe.near_one or self._coverage.would_gain(coverage.levels(pair)):
                    self._judge(label, truth, [recipe], moved=True)
                    pair.varied = pair.varied or recipe
        except Wrong as wrong:
            raise Wrong(f"right on the given inputs, but not on {label} ones: {wrong}") from None
        if not pair.is_open:
            pair.open()
            self._first = None
        return can_take

    @contextmanager
    def _if_possible(self, label: str) -> Iterator[None]:
        """For inputs of our own making, on which the reference may raise, or be all rounding error."""
        count = len(self._parts)
        try:
            yield
        except (CannotTell, WorkerError) as error:
            if isinstance(error, WorkerError):
                if len(self._parts) > count:  # the reference's call had returned
                    raise
                self._pair.close()  # an assert on the device spoils the whole process
            self._parts[count:] = [Part(label, "not run", str(error))]

    def _judge(self, label: str, truth: Message, recipes: list[Recipe], **options: bool) -> None:
        pair = self._pair
        self._parts.append(part := Part(label, "fail"))
        answer = pair.call(pair.candidate, recipes[-1], poison=True, **options)
        try:
            error = judging.judge(pair, pair.candidate, answer, truth, recipes)
        except CannotTell:
            part.status = "inconclusive"
            raise
        self._coverage.add(pair)
        if self._first is None:
            self._first = answer["structure"]
            pair.reference.ask("keep", slot="first")
            self._first_profile = pair.profile()
        elif not self._inputs_matter:
            self._inputs_matter = self._first != answer["structure"] or self._first_fails(recipes[-1])
        if doubt := judging.judge_buffers(pair, recipes):
            self._doubts.append(doubt)
        part.status, part.detail = "inconclusive" if doubt else "pass", doubt or f"largest error {error:.1e}"

    def _first_fails(self, recipe: Recipe) -> bool:
        """Whether a candidate that always gave the first outputs would fail the last trial."""
        pair = self._pair
        for x in judging.expected(pair):
            if x.name in self._first_profile:
                first = judging.reader(pair, pair.reference, "first", x.name, x.dtype)
                if tolerance.compare(x, first, pair.config, given=recipe.is_given).failure:
                    return True
        return False

    def _count_nonfinite(self) -> int:
        return sum(x["nonfinite"] for x in self._pair.profile().values())
