# One host with its GPUs, Prometheus and Grafana. There are no tokens and no TLS, so ports are
# published on loopback only. See docs/operating.md.
#
#   TEMPER_SHARED=/srv/temper GRAFANA_PASSWORD=... docker compose up --detach
name: temper

x-temper: &temper
  image: temper:0.1.0
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# At the host's own path, so that the paths in a job file mean the same inside.
x-shared: &shared
  type: bind
  source: ${TEMPER_SHARED:?name a folder for models, data and outputs that user 10001 can write}
  target: ${TEMPER_SHARED}

services:
  controller:
    <<: *temper
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    command:
      - temper-controller
      - --listen=0.0.0.0:7470
      - --insecure
      - --metrics-listen=0.0.0.0:7471
      - --public-metrics
      - --state-dir=${TEMPER_SHARED}/controller
    ports: ["127.0.0.1:7470:7470"]
    volumes: [*shared]
    healthcheck:
      test: [CMD, temper, workers, --controller=127.0.0.1:7470]
      interval: 10s

  worker:
    <<: *temper
    pull_policy: never
    command:
      - temper-worker
      - --controller=controller:7470
      - --insecure
      - --name=local
      - --address=127.0.0.1
      - --metrics-listen=0.0.0.0:7472
      - --public-metrics
      - --state-dir=/var/lib/temper/worker
      - --cache-dir=${TEMPER_SHARED}/cache
    environment:
      HF_HOME: ${TEMPER_SHARED}/huggingface
      HF_TOKEN: ${HF_TOKEN:-}
    depends_on:
      controller: {condition: service_healthy}
    volumes: [*shared]
    # NCCL passes data through shared memory.
    shm_size: 16gb
    ulimits: {memlock: -1}
    # Time for the ranks to save.
    stop_grace_period: 10m
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    image: grafana/grafana:11.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  grafana:
