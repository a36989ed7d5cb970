# Every target sets up what it needs. Only Python 3.11 or later and make are assumed.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each worker would otherwise compile every module again as it starts.
unexport PYTHONDONTWRITEBYTECODE
# Two processes, each taking whole files, so that a file's tests share their clusters.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.PHONY: demo test test-integration test-tensorflow test-deploy test-gpu lint format lock protos bench bench-peers

demo: $(VENV)/has-examples
	$(BIN)/python examples/train_digits.py

test: $(VENV)/has-dev
	$(BIN)/python tests/loopback_only.py $(PYTEST)

test-integration: $(VENV)/has-dev
	$(BIN)/python tests/loopback_only.py $(PYTEST) tests/integration

test-tensorflow: $(VENV)/has-test-tensorflow
	$(BIN)/python tests/loopback_only.py $(BIN)/pytest tests/tensorflow/installed

# Docker publishes its port on the host's network. Everything else is kept off it.
test-deploy: $(VENV)/has-dev
	$(BIN)/python tests/loopback_only.py $(BIN)/pytest -rs tests/deploy --ignore tests/deploy/test_docker.py
	$(BIN)/pytest -rs tests/deploy/test_docker.py

# The tests that otherwise run on fake GPUs, and then a comparison with PyTorch. It needs a CUDA build of torch.
test-gpu: $(VENV)/has-dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"test-gpu needs a GPU, and torch {torch.__version__} sees none")'
	REAL_GPUS=1 $(BIN)/python tests/loopback_only.py $(BIN)/pytest tests/core/test_torch_engine.py tests/core/test_gpu.py \
		tests/integration/test_both_engines.py -k "not cpu_kernels"
	$(BIN)/python benchmarks/gpu.py

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/has-dev
	$(BIN)/python benchmarks/quick.py

bench-peers: $(VENV)/has-dev .venv-peers/ready
	$(BIN)/python benchmarks/compare.py --peers-python .venv-peers/bin/python --plot docs/peers.png
	$(BIN)/python benchmarks/jobs.py --peers-python .venv-peers/bin/python

.venv-peers/ready:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q "tensorflow-cpu==2.21.*" torch==2.13.0 ray "dask[array,distributed]"
	touch $@

# The image's dependencies, at their newest, with the hashes of their files for every platform.
LOCK := $(BIN)/python -m uv pip compile --quiet --upgrade --generate-hashes --only-binary :all: \
	--python-version 3.11 --python-platform linux --custom-compile-command 'make lock'
lock: $(VENV)/has-dev
	$(LOCK) pyproject.toml --extra gcs --extra s3 --output-file deploy/requirements.txt
	$(BIN)/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
		< pyproject.toml | $(LOCK) - --output-file deploy/requirements-build.txt

# Generated code refuses a protobuf runtime older than its generator, so the generator is the
# release that matches the oldest protobuf that pyproject.toml allows.
protos: .venv-protoc/ready
	PATH=$(CURDIR)/.venv-protoc/bin:$$PATH python -m grpc_tools.protoc -I protos \
		--python_out=protos --mypy_out=quiet:protos $$(find protos -name '*.proto')

.venv-protoc/ready:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.74.0 mypy-protobuf==3.6.0
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
