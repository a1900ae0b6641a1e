"""The simulator runs one interleaving. Its verdict must be that of a search through all of them."""

import random
from collections import Counter

import numpy as np

from sim.handmade import Handmade
from tilewright import ir
from tilewright.ir import dtypes

CELLS, EVENTS = 2, 4


def is_safe(roles, arrivals, ready):
    """Tries every order of the roles' steps, of their MMAs' ends and of their copies' landings.

    A role is a list of (action, cell, event). A state holds each role's position, each event's complete
    phases and arrivals since, and the steps that are in flight.
    """
    start = ((0,) * len(roles), tuple((int(r), 0) for r in ready), frozenset())
    seen, work, phase_of = {start}, [start], {}
    while work:
        positions, events, flying = work.pop()
        upcoming = [(r, p) for r, p in enumerate(positions) if p < len(roles[r])]
        steps = {(r, p): roles[r][p] for r, p in [*upcoming, *flying]}
        for one, (action, cell, _) in steps.items():
            if action in ("store", "copy") and any(k != one and s[1] == cell for k, s in steps.items()):
                return False
        if not upcoming and any(steps[key][0] == "copy" for key in flying):
            return False
        moves = [(positions, events, flying - {key}) for key in flying]
        for r, p in upcoming:
            action, _, event = step = roles[r][p]
            after = list(events)
            if action == "wait":
                phase = roles[r][: p + 1].count(step)
                if events[event][0] > phase:
                    return False
                if events[event][0] < phase:
                    continue
            elif action == "retire" and any(k[0] == r and steps[k][0] == "mma" for k in flying):
                continue
            elif action in ("arrive", "copy"):
                complete, count = events[event]
                if count == arrivals[event] or phase_of.setdefault((r, p), complete) != complete:
                    return False
                after[event] = complete, count + 1
            begun = {(r, p)} if action in ("copy", "mma") else set()
            moves.append(((*positions[:r], p + 1, *positions[r + 1 :]), after, flying | begun))
        if upcoming and not moves:
            return False
        for positions, events, flying in moves:
            held = {roles[r][p][2] for r, p in flying}
            events = tuple(
                (complete + 1, 0) if count == arrivals[e] and e not in held else (complete, count)
                for e, (complete, count) in enumerate(events)
            )
            if (state := (positions, events, flying)) not in seen:
                seen.add(state)
                work.append(state)
    return True


def simulate(roles, arrivals, ready):
    b = Handmade()
    source = b.whole(np.ones((1, 1), np.float32))
    with b.region("launch", 1, cluster=1, exit_sync=True):
        shared = b.shared(dtypes.float32, (CELLS, 1, 1), "cells")
        cells = [ir.View.whole(shared, ir.Const(i)) for i in range(CELLS)]
        one = b.load(source)
        for cell in cells:
            b.store(cell, one)
        type = ir.Type("events", dtypes.int64, (1,))
        events = [
            b.emit("events", [], type, arrivals=n, ready=r) for n, r in zip(arrivals, ready, strict=True)
        ]
        for number, steps in enumerate(roles):
            with b.region("role", name=str(number), warps=4, registers=None):
                for action, cell, event in steps:
                    view = None if cell is None else b.view(cells[cell])
                    match action:
                        case "load":
                            b.load(cells[cell])
                        case "store":
                            b.store(cells[cell], one)
                        case "copy":
                            b.add("copy_in", [b.view(source), view, events[event], 0], multicast=False)
                        case "mma":
                            b.emit("mma", [one, view, one, ir.Const(True, dtypes.bool_)], one.type)
                        case "retire":
                            b.add("mma_wait", pending=0)
                        case _:
                            b.add(action, [events[event], 0], cluster=False)
    b.run(verified=False)  # no language could fill the cells before the roles start


def damaged_pipeline(rng):
    """A correct ring with one or two consumers, after up to two random edits."""
    stages, consumers = rng.choice([1, 2]), rng.choice([1, 2])
    roles = [[] for _ in range(1 + consumers)]
    for turn in range(rng.randint(1, 3)):
        cell = full = turn % stages
        empty = CELLS + cell
        fill = rng.choice([[("copy", cell, full)], [("store", cell, None), ("arrive", None, full)]])
        roles[0] += [("wait", None, empty), *fill]
        for steps in roles[1:]:
            use = rng.choice([[("load", cell, None)], [("mma", cell, None), ("retire", None, None)], []])
            steps += [("wait", None, full), *use, ("arrive", None, empty)]
    arrivals, ready = [1, 1, consumers, consumers], [False, False, True, True]
    for _ in range(rng.randint(0, 2)):
        steps, event = rng.choice(roles), rng.randrange(EVENTS)
        at = rng.randrange(len(steps))
        match rng.randrange(6):
            case 0:
                del steps[at]
            case 1:
                steps.insert(rng.randrange(len(steps)), steps.pop(at))
            case 2:
                rng.choice(roles).insert(at, steps[at])
            case 3:
                steps.insert(at, (rng.choice(["wait", "arrive"]), None, event))
            case 4:
                arrivals[event] = rng.randint(1, 3)
            case 5:
                ready[event] = not ready[event]
    rng.shuffle(roles)
    return roles, arrivals, ready


def test_verdicts_match_an_exhaustive_search():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(1500):
        program = damaged_pipeline(rng)
        try:
            simulate(*program)
            verdict = None
        except ir.ExecutionError as error:
            verdict = error
        assert (verdict is None) == is_safe(*program), (program, str(verdict))
        outcomes[type(verdict).__name__] += 1
    assert set(outcomes) == {"NoneType", "Race", "Deadlock"}
    assert min(outcomes.values()) > 100
