MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PROTOS ?= $(wildcard protos/cleave/v1/*.proto)

protos:
	PATH=$(BIN):$$PATH $(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=services --mypy_out=quiet:services \
		--grpc_python_out=services --mypy_grpc_out=quiet:services $(PROTOS)
	grep -L '^class ' services/cleave/v1/*_grpc.py | sed 'p;s/$$/i/' | xargs -r rm -f

.PHONY: protos
