PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test benchmark gpu-check server-test

demo: .venv/installed
	$(BIN)/genrec-deploy run demo

# A few tests use two threads. OpenMP threads that spin on a busy core would slow those tests tenfold.
test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadgroup

benchmark: .venv/installed-benchmark .venv-server/installed
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: .venv/installed-test
	$(BIN)/python -m pytest --gpu tests/ops/triton/test_kernels.py tests/ops/test_cuda_training.py tests/gpu
	$(BIN)/python -m benchmarks.gpu

server-test: .venv/installed-test .venv-server/installed
	$(BIN)/pytest --server=.venv-server --capture=no tests/pipeline/triton/test_server.py

# This server answers with empty tensors under numpy 2, so it cannot share .venv.
.venv-server/installed: genrec_deploy/pipeline/triton/requirements.txt
	$(PYTHON) -m venv .venv-server
	.venv-server/bin/pip install --quiet nvidia-pytriton==0.7.0 'numpy<2' onnxruntime --requirement $<
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-benchmark: .venv/installed-test
	$(BIN)/pip install --quiet --editable '.[test,benchmark]'
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ .venv/installed
