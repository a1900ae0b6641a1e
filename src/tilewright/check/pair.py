"""A reference and a candidate, each alive in its own process."""

from __future__ import annotations

import contextlib
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tilewright.check import processes
from tilewright.check.config import Config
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
    uneven_norms: bool = False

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
    has_affine_norm: bool = False
    shares_all_weights: bool = True


class Pair:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.config = setup, setup.config
        self.notes: dict[str, None] = {}  # in order, and each once
        self.files: set[str] = set()
        self.is_correct = False
        self.varied: Recipe | None = None  # the first varied inputs on which the candidate was right
        self.draws: list[Message] = []
        self._workers: list[Worker] = []
        self._profile: Message | None = None

    def open(self) -> None:
        """Starts both, unless they are running, and calls each once."""
        if self._workers and all(worker.process.status is None for worker in self._workers):
            return
        self.close()
        for lock in self.setup.folder.glob("build/*/lock"):  # a killed build's, which would hang the next
            lock.unlink()
        self.traits = Traits()
        self.reference = self._fork("reference")
        self.load(self.reference)
        self._init = self.reference.ask("draw", slot="init", seed=self.config.seed)
        self.draws = [self.reference.ask("draw", slot=f"draw {i}", seed=self.config.seed + i) for i in (0, 1)]
        self.reference.ask("build", seed=self.config.seed, uneven=self.setup.uneven_norms)
        self._weights = self.reference.ask("weights")
        self._find_traits()
        self.candidate = self.new_candidate()
        is_random = self.call(self.candidate, Recipe(), poison=True)["random"]
        if is_random and self.traits.mode == "no dropout":  # its dropout is fused, so only eval() stops it
            self.traits.mode = "eval"
            self._configure(self.reference)
            self._configure(self.candidate)
        if self.traits.mode != "as built":
            self.note(f"The reference draws random numbers, so both ran in the mode '{self.traits.mode}'.")

    def close(self) -> None:
        for worker in self._workers:
            if worker.process.status is None:
                with contextlib.suppress(WorkerError):
                    summary = worker.ask("summary")
                    self.files.update(summary["files"])
                    self.notes |= dict.fromkeys(summary["fallbacks"])
            worker.process.close()
        self._workers = []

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
        worker.ask("build", seed=self.config.seed, uneven=self.setup.uneven_norms)
        self._relay("weights", self._weights, worker)
        if unmatched := worker.ask("adopt_weights")["unmatched"]:
            self.traits.shares_all_weights = False
            names = ", ".join(unmatched[:5]) + ", ..." * (len(unmatched) > 5)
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

    def call(self, worker: Worker, recipe: Recipe, **options: Any) -> Message:
        if worker is self.reference:
            self._profile = None
        return worker.ask("call", recipe=asdict(recipe), seed=self.call_seed, **options)

    def _fork(self, role: str) -> Worker:
        setup = self.setup
        self._workers.append(
            processes.fork(role, setup.folder / f"{role}.log", setup.variables, setup.timeout)
        )
        return self._workers[-1]

    def _configure(self, worker: Worker) -> None:
        traits = self.traits
        worker.ask("configure", mode=traits.mode, continuous=traits.continuous, state=traits.state)

    def _find_traits(self) -> None:
        """KernelBench runs models as they are built, in training mode. Only dropout changes that."""
        traits = self.traits
        is_random = self.call(self.reference, Recipe())["random"]
        survey = self.reference.ask("survey")
        traits.continuous, traits.state = survey["continuous"], survey["state"]
        traits.has_affine_norm = survey["affine_norm"]
        self._configure(self.reference)
        for mode in ("no dropout", "eval") if survey["batch_norm"] else ("eval",):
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
