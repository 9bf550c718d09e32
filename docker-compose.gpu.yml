# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  worker:
    shm_size: ${SHM_SIZE:-16gb}
    ulimits:
      memlock: -1
    deploy:
      replicas: 1  # It takes all the machine's GPUs, and a second would book them again.
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
