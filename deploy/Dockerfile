# The CPU images. From the repository's root:
#   docker build -f deploy/Dockerfile -t cleave:0.1.0 .
#   docker build -f deploy/Dockerfile --target frontend -t cleave-frontend:0.1.0 .
ARG PYTHON=docker.io/library/python:3.11-slim-bookworm

FROM ${PYTHON} AS builder
RUN pip install --no-cache-dir uv
ENV UV_PROJECT_ENVIRONMENT=/opt/cleave UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /source
COPY pyproject.toml uv.lock ./

# Dependencies come before the source, so that a change of code does not fetch them again.
FROM builder AS frontend-packages
ARG WITHOUT="--no-install-package paddlepaddle --no-install-package networkx --no-install-package opt-einsum \
    --no-install-package numba --no-install-package llvmlite"
RUN uv sync --frozen --no-dev --no-install-project ${WITHOUT}
COPY . .
RUN uv sync --frozen --no-dev --no-editable ${WITHOUT}

FROM builder AS worker-packages
RUN uv sync --frozen --no-dev --no-install-project
COPY . .
RUN uv sync --frozen --no-dev --no-editable

FROM ${PYTHON} AS base
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home cleave \
    && install -d -o cleave -g cleave /cache
ENV PATH=/opt/cleave/bin:$PATH HOME=/cache HF_HOME=/cache/huggingface PYTHONUNBUFFERED=1
EXPOSE 8000 8001
ENTRYPOINT ["cleave"]

# The gateway, preprocessor, postprocessor and controller: no Paddle and no Numba.
FROM base AS frontend
COPY --from=frontend-packages /opt/cleave /opt/cleave
USER 10001:10001

# Every service, and `cleave serve`. Paddle needs OpenMP.
FROM base AS worker
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 redis-server && rm -rf /var/lib/apt/lists/*
COPY --from=worker-packages /opt/cleave /opt/cleave
USER 10001:10001
