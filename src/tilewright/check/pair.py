"""A reference and a candidate, each alive in its own process."""

from __future__ import annotations

import contextlib
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tilewright.check import matching, processes
from tilewright.check.config import Config
from tilewright.check.matching import Weight
from tilewright.check.processes import CHUNK, Worker, WorkerError
from tilewright.check.recipes import Recipe
from tilewright.workers import Message


@dataclass(frozen=True)
class Setup:
    reference: Path
    candidate: Path
    folder: Path
    """For logs and builds."""
    config: Config
    device: str
    timeout: float
    strict: bool

    @property
    def variables(self) -> dict[str, str]:
        # Candidates often give their extensions the same name.
        variables = {"TORCH_EXTENSIONS_DIR": str(self.folder / "build")}
        variables |= {"CUDA_VISIBLE_DEVICES": ""} if self.device == "cpu" else {}
        return variables | ({"TILEWRIGHT_STRICT": "1"} if self.strict else {})


@dataclass
class Traits:
    """What the first calls show of a problem."""

    mode: str = "as built"
    continuous: list[str] = field(default_factory=list)
    state: list[str] = field(default_factory=list)
    is_random: bool = False
    has_batch_norm: bool = False
    constants: dict[str, bool] = field(default_factory=dict)
    """The weights that start constant, and whether a right candidate might rely on the values of each."""


class Pair:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.config = setup, setup.config
        self.notes: dict[str, None] = {}  # in order, and each once
        self.omitted: dict[str, str] = {}
        """What was switched off or left untried, and why."""
        self.files: set[str] = set()
        self.is_correct = False
        self.varied: Recipe | None = None  # the first varied inputs on which the candidate was right
        self.draws: list[Message] = []
        self.varied_constants: list[str] = []
        self.counterparts: dict[str, Weight] = {}
        """The candidate's tensors for the reference's constants and state, by the reference's paths."""
        self._ours: list[Weight] = []  # the reference's
        self._theirs: list[Weight] | None = None
        self._skipped: list[str] = []  # weights that the candidate is not given
        self._workers: list[Worker] = []
        self._profile: Message | None = None

    @property
    def is_open(self) -> bool:
        return bool(self._workers) and all(worker.process.status is None for worker in self._workers)

    def open(self) -> None:
        """Starts both, unless they are running, and calls each once."""
        if self.is_open:
            return
        self.close()
        for lock in self.setup.folder.glob("build/*/lock"):  # a killed build's, which would hang the next
            lock.unlink()
        self.traits = Traits()
        self.reference = self._fork("reference")
        self.load(self.reference)
        self._init = self.reference.ask("draw", slot="init", seed=self.config.seed)
        self.draws = [self.reference.ask("draw", slot=f"draw {i}", seed=self.config.seed + i) for i in (0, 1)]
        self.varied_constants, self._skipped, self._theirs = [], [], None
        self._build_reference()
        found = self.reference.ask(
            "find_constants", paths=[x.path for x in self._ours], seed=self.config.seed + 1
        )
        self._find_traits()
        untested = [path for path in found["untested"] if path not in self.traits.state]
        gates = self.reference.ask("find_gates", paths=untested)["paths"] if untested else []
        self.traits.constants = found["varied"] | dict.fromkeys(gates, True)
        if untested := [path for path in untested if path not in gates]:
            why = "a right candidate may rely on these constants, so work that they hide is not tested"
            self.omitted[f"other values of {listed(untested)}"] = why
        self.candidate = self.new_candidate()
        is_random = self.call(self.candidate, Recipe(), poison=True)["random"]
        if is_random and self.traits.mode == "no dropout":  # its dropout is fused, so only eval() stops it
            self.traits.mode = "eval"
            self._configure(self.reference)
            self._configure(self.candidate)
        if self.traits.mode != "as built":
            why = f"the reference draws random numbers, so both ran in the mode '{self.traits.mode}'"
            self.omitted["dropout"] = why
            if self.traits.mode == "eval" and (self.traits.has_batch_norm or self.traits.state):
                self.omitted["batch statistics" if self.traits.has_batch_norm else "buffer updates"] = why

    def close(self) -> None:
        for worker in list(self._workers):
            self._summarise(worker)
            self.close_worker(worker)

    def vary_constants(self, negated: list[str] | None = None) -> Message:
        """Builds both anew, with other values for the weights that start constant, or with some negated."""
        self._summarise(self.candidate)
        self.close_worker(self.candidate)
        paths = self.varied_constants or list(self.traits.constants)
        answer = self.reference.ask("vary_constants", paths=paths, seed=self.config.seed, negated=negated)
        self.varied_constants, self._constants = answer["paths"], answer["description"]
        before = self._ours
        self._build_reference()
        # The candidate gets these right by itself, and may fold a constant into them.
        digests = [{(x.path, x.digest) for x in each} for each in (before, self._ours, self._theirs or [])]
        self._skipped = [path for path, _ in set.intersection(*digests) if path]
        self._configure(self.reference)
        self.candidate = self.new_candidate()
        return answer

    def is_given(self, recipe: Recipe) -> bool:
        """Whether a call has the weights and the range of inputs that the problem's author chose."""
        return recipe.is_given and not self.varied_constants

    def is_matched(self, path: str) -> bool:
        """Whether the candidate has this tensor of the reference by name, and not merely by a guess."""
        shapes = [x.shape for x in self._ours if x.path == path]
        return (x := self.counterparts.get(path)) is not None and x.path == path and [x.shape] == shapes

    def note(self, text: str) -> None:
        self.notes[text] = None

    def new_candidate(self) -> Worker:
        worker = self._fork("candidate")
        self.load(worker)
        self.set_up(worker)
        return worker

    def close_worker(self, worker: Worker) -> None:
        worker.process.close()
        self._workers.remove(worker)

    def load(self, worker: Worker) -> None:
        path = str(getattr(self.setup, worker.role))
        worker.ask("load", path=path, role=worker.role, device=self.setup.device, seed=self.config.seed)

    def set_up(self, worker: Worker) -> None:
        """Gives a worker the reference's arguments, weights and inputs."""
        self._relay("init", self._init, worker)
        if self.varied_constants:
            self._relay("constants", self._constants, worker)
        pins = [(x.number, path) for path, x in self.counterparts.items() if path in self.varied_constants]
        worker.ask("build", seed=self.config.seed, pins=pins)
        if self._theirs is None:
            self._theirs = _inventory(worker)
            paths = {*self.traits.constants, *self.traits.state}
            self.counterparts = matching.match(self._ours, self._theirs, paths)
        self._relay("weights", self._weights, worker)
        answer = worker.ask("adopt_weights", skipped=self._skipped, state=self._state(worker))
        if unmatched := answer["unmatched"]:
            names = listed(unmatched)
            self.note(
                f"The candidate has no weight of the name and shape of {names}; only the seed was shared."
            )
        for i, description in enumerate(self.draws):
            self._relay(f"draw {i}", description, worker)
        self._configure(worker)

    def redraw(self, draw: int, seed: int) -> None:
        self.draws[draw] = self.reference.ask("draw", slot=f"draw {draw}", seed=seed)
        self._relay(f"draw {draw}", self.draws[draw], self.candidate)

    @property
    def call_seed(self) -> int | None:
        return self.config.seed if self.traits.is_random else None

    def profile(self) -> Message:
        """The sizes of the reference's last outputs."""
        if self._profile is None:
            self._profile = self.reference.ask("profile")
        return self._profile

    def read_buffers(self) -> tuple[list[str], list[str]]:
        """Puts the buffers that the reference has just changed in place of both models' outputs.

        Gives their paths, and those that the candidate lacks.
        """
        changed = self.reference.ask("changed_buffers") if self.traits.state else {}
        names: list[str] = []
        for worker in (self.reference, self.candidate) if changed else ():
            paths = dict(zip(self.traits.state, self._state(worker), strict=True))
            wanted = {f"buffer {path}": [paths[path], *form] for path, form in changed.items()}
            names, self._profile = worker.ask("read_buffers", wanted=wanted)["names"], None
        return list(changed), [path for path in changed if f"buffer {path}" not in names]

    def call(self, worker: Worker, recipe: Recipe, **options: Any) -> Message:
        if worker is self.reference:
            self._profile = None
        return worker.ask("call", recipe=asdict(recipe), seed=self.call_seed, **options)

    def _build_reference(self) -> None:
        pins = [(x.number, x.path) for x in self._ours if x.path in self.varied_constants]
        self.reference.ask("build", seed=self.config.seed, pins=pins)
        self._ours, self._weights = _inventory(self.reference), self.reference.ask("weights")

    def _summarise(self, worker: Worker) -> None:
        if worker.process.status is None:
            with contextlib.suppress(WorkerError):
                summary = worker.ask("summary")
                self.files.update(summary["files"])
                self.notes |= dict.fromkeys(summary["fallbacks"])

    def _state(self, worker: Worker) -> list[str]:
        """Its paths for the tensors that a call changes."""
        renamed = self.counterparts if worker.role == "candidate" else {}
        return [(renamed[path].path if path in renamed else None) or path for path in self.traits.state]

    def _fork(self, role: str) -> Worker:
        setup = self.setup
        self._workers.append(
            processes.fork(role, setup.folder / f"{role}.log", setup.variables, setup.timeout)
        )
        return self._workers[-1]

    def _configure(self, worker: Worker) -> None:
        traits = self.traits
        worker.ask("configure", mode=traits.mode, continuous=traits.continuous, state=self._state(worker))

    def _find_traits(self) -> None:
        """KernelBench runs models as they are built, in training mode. Only dropout changes that."""
        traits = self.traits
        is_random = self.call(self.reference, Recipe())["random"]
        survey = self.reference.ask("survey")
        traits.continuous, traits.state = survey["continuous"], survey["state"]
        traits.has_batch_norm = survey["batch_norm"]
        self._configure(self.reference)
        for mode in ("no dropout", "eval") if traits.has_batch_norm or traits.state else ("eval",):
            if is_random:
                traits.mode = mode
                self._configure(self.reference)
                is_random = self.call(self.reference, Recipe())["random"]
        traits.is_random = is_random

    def _relay(self, slot: str, description: Message, worker: Worker) -> None:
        worker.ask("expect", slot=slot, description=description)
        for name, spec in description["tensors"].items():
            for start in range(0, math.prod(spec["shape"]), CHUNK):
                data = self.reference.read(slot, name, start, start + CHUNK)
                worker.ask("write", memoryview(data), slot=slot, name=name, start=start)


def listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 5 else [*names[:5], "..."])


def _inventory(worker: Worker) -> list[Weight]:
    return [Weight(*x) for x in worker.ask("inventory")["weights"]]
