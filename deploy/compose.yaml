# One container per service, on one host. From this folder:
#   export CLEAVE_API_KEY=$(openssl rand -hex 20) CLEAVE_CLUSTER_SECRET=$(openssl rand -hex 20) REDIS_PASSWORD=$(openssl rand -hex 20)
#   docker compose up --build --scale decode=2
name: cleave

x-closed: &closed
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  tmpfs: [/tmp]

x-environment: &environment
  CLEAVE_MODEL: ${CLEAVE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  CLEAVE_REVISION: ${CLEAVE_REVISION:-}
  CLEAVE_LORA_MODULES: ${CLEAVE_LORA_MODULES:-}
  CLEAVE_KV_DISK_DIR: ${CLEAVE_KV_DISK_DIR:-}  # /cache/kv keeps KV on the volume
  CLEAVE_REDIS_URL: redis://redis:6379
  CLEAVE_REDIS_PASSWORD: ${REDIS_PASSWORD:?}
  CLEAVE_CLUSTER_SECRET: ${CLEAVE_CLUSTER_SECRET:?}
  CLEAVE_BIND_HOST: 0.0.0.0
  CLEAVE_METRICS_PORT: "9090"
  CLEAVE_GRACE_PERIOD: "60"
  HF_TOKEN: ${HF_TOKEN:-}

x-service: &service
  <<: *closed
  build: {context: .., dockerfile: deploy/Dockerfile, target: frontend}
  # Peers dial the container itself: a service's name stands for all its replicas.
  entrypoint: [sh, -c, 'CLEAVE_ADVERTISE_HOST=$$(hostname -i | cut -d " " -f 1) exec cleave "$$@"', cleave]
  environment: *environment
  volumes: [cache:/cache]
  depends_on: [redis]
  stop_grace_period: 70s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9090/health')"]
    interval: 10s
    start_period: 30m

x-worker: &worker
  <<: *service
  build: {context: .., dockerfile: deploy/Dockerfile, target: worker}

services:
  redis:
    <<: *closed
    image: docker.io/library/redis:7.2-alpine
    user: redis
    command: [redis-server, --requirepass, "${REDIS_PASSWORD:?}", --save, "", --appendonly, "no"]
  gateway:
    <<: *service
    command: [gateway]
    environment:
      <<: *environment
      CLEAVE_HOST: 0.0.0.0
      CLEAVE_API_KEY: ${CLEAVE_API_KEY:?}
      CLEAVE_ADMIN_API_KEY: ${CLEAVE_ADMIN_API_KEY:-}
      CLEAVE_ALLOWED_ORIGINS: ${CLEAVE_ALLOWED_ORIGINS:-}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
  preprocessor:
    <<: *service
    command: [preprocessor]
  postprocessor:
    <<: *service
    command: [postprocessor]
  prefill:
    <<: *worker
    command: [prefill]
  decode:
    <<: *worker
    command: [decode]

volumes:
  cache:
