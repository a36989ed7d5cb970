# export EAGERLY_TOKEN=$(openssl rand -hex 32)
# docker compose -f deploy/compose.yaml up --build --detach --scale worker=3
name: eagerly

x-server: &server
  build:
    context: ..
    args:
      BASE_IMAGE: ${EAGERLY_BASE_IMAGE:-python:3.11-slim}
  restart: unless-stopped
  stop_grace_period: 15s  # A worker takes up to 10 s to finish queued work.
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  coordinator:
    <<: *server
    command: [coordinator, --state-dir, /data]
    environment:
      EAGERLY_TOKEN: ${EAGERLY_TOKEN:?set EAGERLY_TOKEN to a long random secret, and give your client the same}
    ports: ["127.0.0.1:${EAGERLY_PORT:-7470}:7470"]
    volumes: ["keys:/data"]

  worker:
    <<: *server
    command: [worker, --coordinator, "coordinator:7470", --allow-path, /data]
    environment:
      EAGERLY_TOKEN: ${EAGERLY_TOKEN:-}
      # A container cannot see the other workers, and would take every core for itself.
      EAGERLY_THREADS: ${EAGERLY_THREADS:-1}
      EAGERLY_MEMORY_LIMIT: ${EAGERLY_MEMORY_LIMIT:-}
      EAGERLY_ALLOW_CODE: ${EAGERLY_ALLOW_CODE:-}
    # Tensors spill to /var/tmp, since /tmp is in memory.
    volumes: ["data:/data", "spill:/var/tmp"]
    depends_on: [coordinator]
    deploy:
      replicas: 2

volumes:
  data:
  keys:
  spill:
