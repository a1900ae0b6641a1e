"""`tilewright bench drafts`: kernels that no library has, as an author would first write them.

They measure the compiler, not the author, so their code and their first-guess tile sizes are never tuned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from tilewright import harness
from tilewright.bench.comparison import METHOD, time_verified
from tilewright.bench.drafts import (
    attention_backward,
    decoding,
    delta_rule,
    gemms,
    memory_bound,
    random_numbers,
)
from tilewright.bench.drafts.draft import Draft, verify
from tilewright.harness import machine
from tilewright.harness.report import Report, Result

# Each takes a device, and whether to use small sizes.
CASES: dict[str, Callable[[str, bool], Draft]] = {
    "attention_backward": partial(attention_backward.draft, fused=False),
    "attention_backward_atomic": partial(attention_backward.draft, fused=True),
    "paged_decode_gather16": partial(decoding.paged, page=16, by_page=False),
    "paged_decode_page64": partial(decoding.paged, page=64, by_page=True),
    "mla_decode": decoding.mla,
    "gated_delta_rule": partial(delta_rule.draft, by_products=False),
    "gated_delta_rule_by_products": partial(delta_rule.draft, by_products=True),
    "linear_cross_entropy": gemms.linear_cross_entropy,
    "gather_gemm": gemms.gather_gemm,
    "split_k_gemm": gemms.split_k_gemm,
    "adamw": memory_bound.adamw,
    "bias_gradient": memory_bound.bias_gradient,
    "embedding_backward": memory_bound.embedding_backward,
    "causal_conv1d": memory_bound.causal_conv1d,
    "dropout": partial(random_numbers.dropout, dtype=torch.bfloat16),
    "dropout_float32": partial(random_numbers.dropout, dtype=torch.float32),
}


def race(name: str, compiled: bool, rounds: int | None, device: str) -> Result:
    on_gpu = device == "cuda"
    draft, case = CASES[name](device, not on_gpu), {"size": "full" if on_gpu else "small"}
    torch.manual_seed(0)
    input_sets = harness.rotating(draft.make_inputs)
    ours, verdicts = {name: partial(draft.ours, lambda x: x)}, {name: verify(draft, input_sets[0])}
    peers = {"eager": draft.peer}
    if compiled and draft.compile_peer:
        torch.compiler.reset()
        peers["compiled"] = torch.compile(draft.peer, dynamic=False, fullgraph=True)
    (result,) = time_verified(case, ours, verdicts, peers, input_sets, 0, rounds)
    if not (compiled and result.timing):
        return result
    best = min(result.peers.values(), key=lambda timing: timing.microseconds)
    return replace(result, peers={"best": best, **result.peers})


def run(
    names: Sequence[str] = (), compiled: bool = True, rounds: int | None = None, device: str | None = None
) -> Report:
    where = device or machine.best_device()
    compiled = compiled and where == "cuda"
    results = [race(name, compiled, rounds, where) for name in names or CASES]
    peers = "best is the faster of torch eager and compiled." if compiled else "No peer was compiled."
    return Report("drafts", results, notes=[machine.summary(device), METHOD, peers], device=device)
