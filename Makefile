MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROTOS ?= $(wildcard protos/cleave/v1/*.proto)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run install test test-models test-chaos test-clients test-kubernetes test-gpu bench bench-gpu lint protos settings-doc

run: install
	@exec $(BIN)/cleave serve --model "$(MODEL)" $(ARGS)

install: .venv/installed

.venv/installed: pyproject.toml uv.lock .ci/install
	sh .ci/install
	@touch $@

test: install
	$(BIN)/pytest $(ARGS)

test-models test-chaos test-clients test-kubernetes: install
	$(BIN)/pytest -m $(@:test-%=%) --timeout 7200 -rP $(ARGS)

test-gpu: install
	$(BIN)/python -m pytest tests/gpu -m gpu $(ARGS)

bench-gpu: install
	$(BIN)/python -m tests.bench.gpu $(ARGS)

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
