.DEFAULT_GOAL := run
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROTOS ?= $(wildcard protos/cleave/v1/*.proto)
BIN := .venv/bin
# cpu, or a build in Paddle's own index, such as cu126.
ifndef PADDLE_BUILD
PADDLE_BUILD := $(shell sh .ci/paddle-build)
endif

# `make test-gpu PYTHON=python3` and `make bench-gpu PYTHON=python3` install nothing, and use what that Python has.
ifeq ($(origin PYTHON),command line)
export PYTHONPATH := $(CURDIR)/services$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := $(BIN)/python
export PATH := $(CURDIR)/$(BIN):$(PATH)
test-gpu bench-gpu: .venv/with-triton
endif

.PHONY: run install test test-models test-chaos test-clients test-kubernetes test-images test-gpu bench bench-gpu lint protos settings-doc

run: install
	@exec $(BIN)/cleave serve --model "$(MODEL)" $(ARGS)

install: .venv/installed-$(PADDLE_BUILD)

.venv/installed-%: pyproject.toml uv.lock .ci/install
	sh .ci/install $*

.venv/with-triton: .venv/installed-$(PADDLE_BUILD)
	sh .ci/install $(PADDLE_BUILD) --extra gpu
	@touch $@

# These expect the CPU kernels, also on a host with GPUs.
test test-models test-chaos test-clients test-kubernetes test-images bench: export CUDA_VISIBLE_DEVICES :=

test: install
	$(BIN)/pytest $(ARGS)

test-models test-chaos test-clients test-kubernetes test-images: install
	$(BIN)/pytest -m $(@:test-%=%) --timeout 7200 -rP $(ARGS)

test-gpu:
	$(PYTHON) -m pytest tests/gpu -m gpu $(ARGS)

bench-gpu:
	$(PYTHON) -m tests.bench.gpu $(ARGS)

bench: install
	$(BIN)/python -m tests.bench $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: install
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=services --mypy_out=quiet:services \
		--grpc_python_out=services --mypy_grpc_out=quiet:services $(PROTOS)
	@grep -L '^class ' services/cleave/v1/*_grpc.py | sed 'p;s/$$/i/' | xargs rm -f

settings-doc: install
	$(BIN)/python -m cleave.cli.reference > docs/settings.md
	$(BIN)/python helm/schema.py
