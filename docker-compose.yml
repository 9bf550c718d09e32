# Needs RUNGWAY_TOKEN, RAY_AUTH_TOKEN and POSTGRES_PASSWORD; docs/running.md shows how to make them.
name: rungway

x-node: &node
  build: .
  init: true
  restart: unless-stopped
  shm_size: 2gb
  volumes:
    - files:/files

x-ray-auth: &ray-auth
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in .env}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: rungway
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=rungway]
      interval: 5s
      retries: 12

  ray:
    <<: *node
    command: ray start --head --port=6379 --include-dashboard=false --object-store-memory=100000000 --block
    environment: *ray-auth
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 10s
      retries: 12

  service:
    <<: *node
    # A Ray driver needs a node beside it. This one offers no resources, so nothing trains here.
    command:
      - sh
      - -c
      - >-
        ray start --address=ray:6379 --num-cpus=0 --num-gpus=0 --object-store-memory=100000000
        && exec rungway serve --host 0.0.0.0
    environment:
      <<: *ray-auth
      RAY_ADDRESS: ray:6379
      RUNGWAY_TOKEN: ${RUNGWAY_TOKEN:?set it in .env}
      RUNGWAY_DATABASE_URL: postgresql://rungway:${POSTGRES_PASSWORD:?set it in .env}@postgres/rungway
      RUNGWAY_STORAGE_URL: /files
      RUNGWAY_ADVERTISE_URL: http://service:8642
    ports:
      - 127.0.0.1:8642:8642
    stop_grace_period: 30s
    depends_on:
      postgres: {condition: service_healthy}
      ray: {condition: service_healthy, restart: true}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8642/healthz')"]
      interval: 10s
      retries: 12

volumes:
  database:
  files:
