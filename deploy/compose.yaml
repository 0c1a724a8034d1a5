# Two replicas behind Envoy on localhost:50051 (gRPC) and 8000 (HTTP), and Prometheus on 9090.
#   mkdir -p secrets && openssl rand -hex 32 >> secrets/tokens
#   docker compose -f deploy/compose.yaml up --build
name: tokenwire

x-replica: &replica
  build: ..
  environment:
    # On the hub, or /models/FILE for a file in the folder MODELS.
    TOKENWIRE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct-GGUF/smollm2-360m-instruct-q8_0.gguf}
    TOKENWIRE_TOKEN_FILE: /secrets/tokens
    TOKENWIRE_HTTP_LISTEN: 0.0.0.0:8000
    TOKENWIRE_METRICS_LISTEN: 0.0.0.0:9090
    # Short, so that Envoy moves overflow to the other replica.
    TOKENWIRE_MAX_QUEUE: "16"
    # Above the interval of Envoy's health check.
    TOKENWIRE_DRAIN_DELAY: "2"
    TOKENWIRE_DRAIN_SECONDS: "25"
    HF_TOKEN:
  stop_grace_period: 40s
  # Each replica starts a thread for each core that it may use, so do not let them share cores.
  cpus: ${CPUS:-1}
  volumes:
    - cache:/cache
    - ${MODELS:-.}:/models:ro
    # A folder, since a mounted file, as a Compose secret is, keeps its old tokens once replaced.
    - type: bind
      source: ${SECRETS:-../secrets}
      target: /secrets
      read_only: true
      bind: { create_host_path: false }
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  restart: unless-stopped

services:
  replica-1: *replica
  replica-2: *replica

  envoy:
    image: envoyproxy/envoy:v1.40.2
    # So it stops before them. To drain, stop or restart one replica at a time.
    depends_on: [replica-1, replica-2]
    volumes: [./envoy.yaml:/etc/envoy/envoy.yaml:ro]
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:${HTTP_PORT:-8000}:8000
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: [./prometheus.yaml:/etc/prometheus/prometheus.yml:ro]
    ports: [127.0.0.1:9090:9090]
    restart: unless-stopped

volumes:
  cache:
