"""The benchmarks of the host: what calls cost it, and the CPU target."""

from __future__ import annotations

from typing import Annotated

import typer

from tilewright.cli.bench.shared import Json, Rounds, finish
from tilewright.cli.options import OnCpu, Several, chosen


def launch(
    first_calls: Annotated[bool, typer.Option(help="Also time first calls, in fresh processes.")] = True,
    json: Json = None,
) -> None:
    """The host's cost of a launch and of a first call, beside Triton's. Needs a GPU."""
    from tilewright.bench import launch

    finish(lambda: launch.run(first_calls), json)


def host(
    operator: Annotated[Several, typer.Option(help="Such as relu, linear or decoding. Repeatable.")] = None,
    call: Annotated[
        Several, typer.Option(help="repeated, new-size, gradient or new-size-gradient. Repeatable.")
    ] = None,
    rounds: Rounds = None,
    cpu: OnCpu = False,
    json: Json = None,
) -> None:
    """The host's cost of each eager operator, beside that of the torch code which it replaces."""
    from tilewright.bench import host
    from tilewright.ops.samples import SAMPLES

    names = chosen("--operator", operator, SAMPLES)
    situations = chosen("--call", call, host.SITUATIONS)
    finish(lambda: host.run(names, situations, rounds, "cpu" if cpu else None), json)


def on_cpu(rounds: Rounds = None, json: Json = None) -> None:
    """The CPU target in one run: GEMMs, their gain from threads, softmax, RMS norm and the first call."""
    from tilewright.bench import cpu

    finish(lambda: cpu.run(rounds), json)
