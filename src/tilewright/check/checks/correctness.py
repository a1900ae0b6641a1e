"""Compares outputs on the problem's inputs, and on others of every sign and scale."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from tilewright.check import judging, tolerance
from tilewright.check.pair import Pair
from tilewright.check.processes import WorkerError
from tilewright.check.recipes import Recipe
from tilewright.check.results import CannotTell, CheckResult, Part, Wrong
from tilewright.workers import Message

# Powers of two change no digit. At 128, exp() overflows unless the maximum is subtracted.
_SCALES = {"small": 1 / 16, "large": 8.0, "huge": 128.0}


def run(pair: Pair, result: CheckResult, parts: Sequence[str]) -> None:
    _Trials(pair, result.parts).run()
    result.detail = f"{sum(part.status == 'pass' for part in result.parts)} trials"


def require(pair: Pair) -> None:
    """For checks whose own findings mean nothing for a wrong candidate."""
    if not pair.is_correct:
        _Trials(pair, []).run()


def _scaled(signed: list[str], scale: float, names: list[str]) -> Recipe:
    return Recipe(signed=signed, scale=scale, scaled=names)


class _Trials:
    def __init__(self, pair: Pair, parts: list[Part]) -> None:
        self._pair, self._parts = pair, parts
        self._first: dict[str, str] | None = None  # the structure of the first outputs
        self._first_profile: Message = {}
        self._inputs_matter = False
        self._nonfinite = 0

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
        pair.reference.ask("drop", slot="first")
        if not self._inputs_matter:
            raise CannotTell("the reference gives the same outputs for all inputs, so a constant would pass")
        if pair.traits.has_affine_norm and pair.traits.shares_all_weights:
            self._uneven_norms()
        pair.is_correct = True

    def _uneven_norms(self) -> None:
        self._pair.close()  # to leave the card's memory to the next
        with closing(Pair(replace(self._pair.setup, uneven_norms=True))) as pair:
            pair.open()
            self._parts.append(part := Part("other norm weights", "fail"))
            try:
                error = judging.verify(
                    pair, pair.candidate, pair.call(pair.candidate, Recipe(), poison=True), Recipe()
                )
                part.status, part.detail = "pass", f"largest error {error:.1e}"
            except CannotTell as doubt:
                part.status, part.detail = "not run", str(doubt)
            except Wrong as wrong:
                raise Wrong(f"right only while norms have weights of 1 and biases of 0: {wrong}") from None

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
        pair = self._pair
        try:
            truth = pair.call(pair.reference, recipe, moved=True)
        except WorkerError as error:
            self._parts.append(Part(label, "not run", str(error)))
            pair.close()  # an assert on the device spoils the whole process
            pair.open()
            self._first = None
            return False
        try:
            self._judge(label, truth, [recipe], moved=True)
            pair.varied = pair.varied or recipe
        except CannotTell as doubt:
            self._parts[-1].status, self._parts[-1].detail = "not run", str(doubt)
        except Wrong as wrong:
            raise Wrong(f"right on the given inputs, but not on {label} ones: {wrong}") from None
        return self._count_nonfinite() <= self._nonfinite

    def _judge(self, label: str, truth: Message, recipes: list[Recipe], **options: bool) -> None:
        pair = self._pair
        self._parts.append(part := Part(label, "fail"))
        answer = pair.call(pair.candidate, recipes[-1], poison=True, **options)
        try:
            error = judging.judge(pair, pair.candidate, answer, truth, recipes)
        except CannotTell:
            part.status = "inconclusive"
            raise
        part.status, part.detail = "pass", f"largest error {error:.1e}"
        if self._first is None:
            self._first = answer["structure"]
            pair.reference.ask("keep", slot="first")
            self._first_profile = pair.profile()
        elif not self._inputs_matter:
            self._inputs_matter = self._first != answer["structure"] or self._first_fails(recipes[-1])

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
