"""What only a card can show: the sanitizer's tools, graphs, streams, Triton and `load_inline`."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

EXAMPLES = Path(__file__).parents[2] / "examples" / "check"
CHECKS = ["correctness", "determinism", "timing-matrix", "simulate", "compute-sanitizer"]
CELLS = ["eager", "graph", "compile", "graph+compile"]
TOOLS = ["memcheck", "initcheck", "racecheck", "synccheck"]

# Each doubles its input, and gets the right values in spite of its fault.
PLANTED = {
    "memcheck": ("out[i] = 2 * x[i]; if (i == 127) out[128] = 0;", "Invalid __global__ write"),
    "initcheck": ("out[i] = spare[i] == 12345.f ? 0 : 2 * x[i];", "Uninitialized __global__ memory read"),
    "racecheck": (
        "__shared__ volatile float s[128]; s[i] = x[i]; out[i] = s[127 - i] == 12345.f ? 0 : 2 * x[i];",
        "Race reported",
    ),
    "synccheck": (
        "__shared__ volatile float s[128]; s[i] = x[i]; if (i % 32 < 16) __syncthreads(); out[i] = 2 * s[i];",
        "Divergent thread",
    ),
}
KERNEL = """
import ctypes
from cuda.bindings import driver, nvrtc

SOURCE = b'''extern "C" __global__ void twice(const float* x, float* out, float* spare) {{
    int i = threadIdx.x; {body} }}'''
torch.empty(1, device="cuda")
_, program = nvrtc.nvrtcCreateProgram(SOURCE, b"twice.cu", 0, [], [])
assert nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90a"])[0] == 0
cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
nvrtc.nvrtcGetCUBIN(program, cubin)
_, kernel = driver.cuModuleGetFunction(driver.cuModuleLoadData(bytes(cubin))[1], b"twice")

def twice(x, stream):
    out, spare = torch.empty_like(x), torch.empty_like(x)
    arguments = (x.data_ptr(), out.data_ptr(), spare.data_ptr()), (ctypes.c_void_p,) * 3
    assert driver.cuLaunchKernel(kernel, 1, 1, 1, 128, 1, 1, 0, stream, arguments, 0)[0] == 0
    return out
"""


def doubling(files, body, stream="torch.cuda.current_stream().cuda_stream"):
    candidate = files.candidate(f"twice(x, {stream})", top=KERNEL.format(body=body))
    return files.reference("2 * x", "torch.randn(128)"), candidate


@pytest.mark.parametrize("tool", PLANTED)
def test_a_planted_fault_is_caught_by_its_tool(check, files, tool):
    body, message = PLANTED[tool]
    outcome = check(*doubling(files, body), "compute-sanitizer", "--only", tool, gpu=True)
    outcome.fails(tool, message, "twice")
    assert f"--only {tool}" in outcome.pair["checks"][0]["repeat"]


def test_a_candidate_that_faults_the_gpu_is_still_sanitized(command, files):
    pair = doubling(files, "if (i % 32 < 17) __syncwarp(0xffff); out[i] = 2 * x[i];")
    outcome = command(*pair, "--only", "synccheck").fails("illegal instruction")
    assert "Barrier error" in outcome.parts["synccheck"]["detail"]


def test_a_fault_that_only_a_graph_has_is_caught(check, files):
    reference = files.reference("2 * x", "torch.randn(128)")
    forward = "return twice(x, torch.cuda.current_stream().cuda_stream) if capturing() else 2 * x"
    top = KERNEL.format(body=PLANTED["racecheck"][0]) + "capturing = torch.cuda.is_current_stream_capturing"
    candidate = files.candidate(forward, top=top)
    check(reference, candidate, "compute-sanitizer", "--only", "racecheck", gpu=True).fails("Race reported")


PAIRS = {name: (name, f"candidates/{name}") for name in ("gemm", "softmax", "attention")}
PAIRS |= {name: ("softmax", f"softmaxes/{name}") for name in ("in_triton", "in_cuda")}


def example(name):
    return EXAMPLES / f"references/{PAIRS[name][0]}.py", EXAMPLES / f"{PAIRS[name][1]}.py"


@pytest.mark.long
@pytest.mark.parametrize("name", PAIRS)
def test_an_example_passes_every_check_of_a_full_run(command, files, name):
    # The default limits are for a machine of one's own. Here each wait for the card queues behind dozens.
    config = files.write(
        "config.json", '{"timing_warmups": 1, "timing_trials": 3, "tool_timeout_seconds": 300}'
    )
    outcome = command(*example(name), "--strict", "--check-config", config).passes()
    expected = dict.fromkeys(CHECKS, "pass") | ({"simulate": "not run"} if name.startswith("in_") else {})
    assert {check["name"]: check["status"] for check in outcome.pair["checks"]} == expected, outcome.shown
    flags = [outcome.parts[cell]["speed"]["flag"] for cell in CELLS]
    assert all(flag is None or "too noisy" in flag for flag in flags), flags
    assert {outcome.parts[tool]["detail"] for tool in TOOLS} == {"an eager call and 2 graph replays"}


def test_initcheck_is_not_believed_about_what_tma_stored(check, files):
    inputs = "torch.randn(520, 328).bfloat16(), torch.randn(328, 776).bfloat16()"
    reference = files.reference("(a @ b)[0].relu()", inputs, arguments="a, b")
    candidate = files.candidate(
        "ops.matmul(a, b)[0].relu()", top="from tilewright import ops", arguments="a, b"
    )
    outcome = check(reference, candidate, "compute-sanitizer", "--only", "initcheck", gpu=True)
    outcome.ends(3, "TMA")


def test_a_launch_that_a_graph_misses_is_stale(check, files):
    pair = doubling(files, "out[i] = 2 * x[i];", stream=0)
    outcome = check(*pair, "timing-matrix", "--only", "eager", "--only", "graph", gpu=True)
    assert outcome.fails("graph:", "current stream").parts["eager"]["status"] == "pass"


def test_work_on_a_side_stream_is_timed(check, files):
    forward = """
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(10_000_000)
            return 2 * x
    """
    candidate = files.candidate(forward, init="self.side = torch.cuda.Stream()")
    outcome = check(files.reference("2 * x"), candidate, "timing-matrix", "--only", "eager", gpu=True)
    assert outcome.passes().parts["eager"]["speed"]["candidate_us"] > 4000


def test_a_model_that_cannot_be_captured_is_not_failed(check, files):
    candidate = files.candidate("x * 2 if x.sum().item() != 12345 else x")
    outcome = check(files.reference("2 * x"), candidate, "timing-matrix", "--only", "graph", gpu=True)
    outcome.ends(3, "graph", "the candidate raised")


def test_unwritten_memory_is_poisoned(check, files):
    candidate = files.candidate("out = torch.empty_like(x)\nout[:, 1:] = x.triu(1)[:, 1:]\nreturn out")
    check(files.reference("x.triu(1)"), candidate, gpu=True).fails("33 of", "never written")


@pytest.mark.alone
def test_a_speed_beyond_the_card_is_flagged(check, files):
    inputs = "torch.randn(4096, 4096, device='cuda'), torch.randn(4096, 4096, device='cuda')"
    reference = files.reference("(a @ b).sum(1)", inputs, arguments="a, b")
    candidate = files.candidate("a @ b.sum(1)", arguments="a, b")
    outcome = check(reference, candidate, "timing-matrix", "--only", "graph", gpu=True, timing_trials=3)
    assert "TFLOP/s" in outcome.passes().parts["graph"]["speed"]["flag"] and "FLAGGED" in outcome.shown


def test_constant_weights_and_buffers_are_followed(check, files):
    init = "self.n, self.gate = nn.BatchNorm1d(70), nn.Parameter(torch.zeros(1))"
    reference = files.reference("self.n(x) + self.gate * x.sin()", init=init)
    check(reference, files.candidate("self.n(x).addcmul(self.gate, x.sin())", init=init), gpu=True).passes()
    check(reference, files.candidate("self.n(x)", init=init), gpu=True).fails("initial values")


def test_tf32_is_not_float32(check, files):
    reference = files.reference("x @ x.T", "torch.randn(256, 256)")
    candidate = files.candidate("x @ x.T", top="torch.backends.cuda.matmul.allow_tf32 = True")
    check(reference, candidate, gpu=True).fails("elements are wrong")


def test_an_output_of_several_gigabytes(check, files):
    reference = files.reference("x[:, None] * x[:20_000]", "torch.randn(30_000)")
    candidate = files.candidate("out = x[:, None] * x[:20_000]\nout[-1, -1] += 1\nreturn out")
    check(reference, candidate, gpu=True).fails("1 of 600,000,000", "[29999, 19999]")


def test_an_input_so_large_that_its_draws_wait_on_the_host(check, files):
    rows = "torch.cuda.get_device_properties(0).total_memory // 40 // 4096 + 1"
    reference = files.reference("x.amax(1)", f"torch.rand({rows}, 1024, device='cuda')")
    check(reference, files.candidate("x.amax(1).clamp(min=0)"), gpu=True).fails("not on negative ones")
