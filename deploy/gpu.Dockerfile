# For x86-64: the worker image with Paddle's CUDA build in place of its CPU build, and Triton.
# From the repository's root:
#   docker build -f deploy/gpu.Dockerfile -t cleave-gpu:0.1.0 .
ARG PYTHON=docker.io/library/python:3.11-slim-bookworm

FROM ${PYTHON} AS packages
# PyPI has no 3.x of paddlepaddle-gpu. Its wheels bring the CUDA libraries, so the base image needs none.
# cu126 runs on drivers from 525 on. GPUs from compute capability 10.0 on need cu129 or cu130.
ARG PADDLE_INDEX=https://www.paddlepaddle.org.cn/packages/stable/cu126/
RUN pip install --no-cache-dir uv
ENV UV_PROJECT_ENVIRONMENT=/opt/cleave UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /source
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-dev --extra gpu --no-install-project --no-install-package paddlepaddle \
    && uv export --frozen --no-dev --no-hashes --no-emit-project --output-file /tmp/locked.txt \
    && version=$(sed -n 's/^paddlepaddle==\([^ ]*\).*/\1/p' /tmp/locked.txt | sort -V | tail -n 1) \
    && uv pip install --python /opt/cleave --constraint /tmp/locked.txt --index "${PADDLE_INDEX}" \
        --index-strategy unsafe-first-match "paddlepaddle-gpu==${version}"
COPY . .
RUN uv pip install --python /opt/cleave --no-deps .

# No C compiler is needed: Triton brings ptxas, and Cleave launches the kernels itself.
FROM ${PYTHON} AS worker
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 redis-server && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /cache --no-create-home cleave \
    && install -d -o cleave -g cleave /cache
COPY --from=packages /opt/cleave /opt/cleave
ENV PATH=/opt/cleave/bin:$PATH HOME=/cache HF_HOME=/cache/huggingface PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
EXPOSE 8000 8001
ENTRYPOINT ["cleave"]
