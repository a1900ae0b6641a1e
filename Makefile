PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
MARK := .venv/.mark
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: run test test-nvrtc test-gpu lint venv

run: venv
	$(BIN)/python -m tilewright bench matmul $(ARGS)

test: venv
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

# torch's cu128 builds bring this NVRTC, whose assembler has habits of its own.
OLD_NVRTC := .venv/nvrtc-12.8/nvidia/cuda_nvrtc/lib
test-nvrtc: venv
	[ -d $(OLD_NVRTC) ] || $(PIP) --no-deps --target .venv/nvrtc-12.8 'nvidia-cuda-nvrtc-cu12==12.8.*'
	TILEWRIGHT_TEST_NVRTC=12.8 LD_LIBRARY_PATH=$(abspath $(OLD_NVRTC)) LD_PRELOAD=libnvrtc.so.12 \
		$(BIN)/python -m pytest -q -n 2 tests/bench/test_tuned_kernels.py tests/backends/cuda/test_clamp_fault.py -k 'not clamped_integer'

test-gpu: venv
	$(BIN)/python tests/on_gpu.py $(ARGS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The mark names the folder and the requirements once an install has finished, and says "unfinished" until
# then. An environment that was cut short or moved is built anew; any other is brought up to date.
venv:
	@set -e; here="$$(pwd -P)"; wanted="$$here $(TORCH) $$(cksum < pyproject.toml)"; \
	mark="$$(cat $(MARK) 2>/dev/null || echo "$$here ")"; \
	if [ "$$mark" = "$$wanted" ] && [ -x $(BIN)/python ]; then exit 0; fi; \
	echo "Setting up .venv"; \
	if [ "$${mark#"$$here "}" = "$$mark" ] || ! $(BIN)/python -m pip --version >/dev/null 2>&1; then \
		$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
			{ echo "Tilewright needs Python 3.11 or newer: try make PYTHON=python3.12" >&2; exit 2; }; \
		$(PYTHON) -m venv --clear .venv; \
	fi; \
	echo unfinished > $(MARK); \
	$(PIP) $(TORCH) -e '.[dev]'; \
	echo "$$wanted" > $(MARK)
