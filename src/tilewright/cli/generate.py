"""`tilewright generate`."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

# A terminal would obey these, and a model can write anything.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def command(
    model: Annotated[str, typer.Argument(help="A GGUF file, or OWNER/REPO/FILE.gguf on Hugging Face.")],
    prompt: Annotated[str, typer.Option(help="What the user says.")],
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest that add up to this.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:N or mps. By default cuda, if any.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Round no activation, key or value.")] = False,
) -> None:
    """Generate text from a GGUF file. The reply goes to standard output, and all else to standard error."""
    from tilewright import llm

    sampling = llm.Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    loaded = llm.load(model, device=device, exact=exact, progress=sys.stderr.isatty())
    tokens = loaded.encode(prompt, system=system, raw=raw)
    following = loaded.continuation(tokens, sampling, max_tokens=max_tokens)
    stops = loaded.tokenizer.stops  # runs the template, which is not to be timed
    times, ending = [time.perf_counter()], ""

    def reply() -> Iterator[int]:
        nonlocal ending
        for token in following:
            times.append(time.perf_counter())
            if token in stops:
                return
            yield token
        ending = " Stopped at --max-tokens." if len(times) > max_tokens else " The context is full."

    encoding = sys.stdout.encoding or "utf-8"
    for text in loaded.tokenizer.stream(reply(), after=tokens):
        shown = _CONTROL_CHARACTERS.sub("", text) if sys.stdout.isatty() else text
        print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)
    print(flush=True)
    # The first step compiles kernels, or captures a graph, so the rate leaves it out if it can.
    steady = times[2:] if len(times) > 3 else times[-2:]
    print(
        f"Read {len(tokens):,} tokens in {times[1] - times[0]:.2f} s, and made {len(times) - 1:,} at "
        f"{(len(steady) - 1) / (steady[-1] - steady[0]):,.1f} tokens/s, on {loaded.device}.{ending}",
        file=sys.stderr,
    )
