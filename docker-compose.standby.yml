# docker compose -f docker-compose.yml -f docker-compose.standby.yml up
x-both: &both
  RUNGWAY_ADVERTISE_URL: http://service:8642,http://standby:8642

services:
  service:
    environment: *both

  standby:
    extends: {file: docker-compose.yml, service: service}
    environment: *both
    ports: !override
      - ${PUBLISH_ON:-127.0.0.1}:8643:8642
