# `make .env` generates the secrets. docs/guides/deployment.md has the rest.
name: rungway

x-node: &node
  build:
    context: .
    args:
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
  init: true
  restart: unless-stopped
  shm_size: ${SHM_SIZE:-2gb}  # PyTorch's data loaders and NCCL need more than Docker's 64 MB.

x-ray-access: &ray-access
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run make .env}

x-storage-keys: &storage-keys
  AWS_ACCESS_KEY_ID: rungway
  AWS_SECRET_ACCESS_KEY: ${STORAGE_SECRET:?run make .env}

# The bundled store's keys serve only its bucket. Those of .env serve every other, as for `inputs`.
x-storage-access: &storage-access
  RUNGWAY_S3_BUCKET: http://rungway:${STORAGE_SECRET:?run make .env}@storage:8333/rungway
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_ENDPOINT_URL:
  AWS_DEFAULT_REGION: ${AWS_DEFAULT_REGION:-us-east-1}

# Docker gives its proxy to every container, which would then send it these calls too.
x-no-proxy: &no-proxy
  no_proxy: &neighbours localhost,127.0.0.1,service,standby,storage,ray,postgres,${NO_PROXY:-}
  NO_PROXY: *neighbours

x-patience: &patience
  interval: 10s
  retries: 12

services:
  postgres:
    image: postgres:17
    user: postgres
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: rungway
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      <<: *patience
      test: [CMD, pg_isready, --host=127.0.0.1, --username=rungway]

  storage:
    <<: *node
    # Only S3, which asks for the keys, is open to the other containers.
    command: >-
      weed server -dir=/data -ip=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=1024
      -volume.max=0 -volume.preStopSeconds=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment:
      <<: [*storage-keys, *no-proxy]
    volumes:
      - objects:/data
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8333/healthz')"]

  ray:
    <<: *node
    command: >-
      ray start --head --port=6379 --num-cpus=0 --num-gpus=0 --include-dashboard=false
      --object-store-memory=100000000 --block
    environment:
      <<: [*ray-access, *no-proxy]
    healthcheck:
      <<: *patience
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]

  worker:
    <<: *node
    command: >-
      ray start --address=ray:6379 --num-cpus=${WORKER_CPUS:-2}
      --object-store-memory=100000000 --block
    environment:
      <<: [*ray-access, *storage-access, *no-proxy]
    deploy:
      replicas: ${WORKERS:-1}
    depends_on:
      ray: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, sh, -c, "grep -qsx raylet /proc/[0-9]*/comm"]

  service:
    <<: *node
    command: rungway serve --host 0.0.0.0
    environment:
      <<: [*ray-access, *storage-access, *no-proxy]
      RAY_ADDRESS: ray:6379
      RUNGWAY_JOIN_RAY: "true"
      RUNGWAY_TOKEN: ${RUNGWAY_TOKEN:?run make .env}
      RUNGWAY_DATABASE_URL: postgresql://rungway:${POSTGRES_PASSWORD:?run make .env}@postgres/rungway
      RUNGWAY_STORAGE_URL: s3://rungway
      RUNGWAY_FORMER_STORAGE_URL: /files
      RUNGWAY_ADVERTISE_URL: http://service:8642
      RUNGWAY_PRICES: ${RUNGWAY_PRICES:-}
      RUNGWAY_WEBHOOK_URL: ${RUNGWAY_WEBHOOK_URL:-}
      RUNGWAY_LOG_FORMAT: json
      RUNGWAY_LOG_LEVEL: info
    volumes:
      - files:/files:ro  # Where a stack without `storage` kept checkpoints; they are copied once.
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:8642:8642
    stop_grace_period: 30s
    depends_on:
      postgres: {condition: service_healthy}
      storage: {condition: service_healthy}
      ray: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8642/healthz')"]

volumes:
  database:
  files:
  objects:
