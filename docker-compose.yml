# Fuseline at localhost:8000, Prometheus at localhost:9090 and Grafana at localhost:3000.
#
#   export FUSELINE_ADMIN_KEY=$(openssl rand -hex 16) FUSELINE_API_KEY=$(openssl rand -hex 16)
#   docker compose up                   on the CPU
#   docker compose --profile gpu up     on an NVIDIA GPU
name: fuseline

x-server: &server
  environment:
    FUSELINE_ADMIN_KEY: ${FUSELINE_ADMIN_KEY:?set it to a secret, for uploading and deleting models}
    FUSELINE_API_KEY: ${FUSELINE_API_KEY:?set it to another secret, for inference and metrics}
  ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
  volumes:
    - store:/store
    - cache:/cache
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  restart: unless-stopped
  stop_grace_period: 35s

services:
  fuseline:
    <<: *server
    # The empty name is the profile that is on when none is chosen.
    profiles: ["", cpu]
    build: {context: ., target: cpu}
    image: fuseline:cpu
    pull_policy: build

  fuseline-gpu:
    <<: *server
    profiles: [gpu]
    build: {context: ., target: nvidia}
    image: fuseline:nvidia
    pull_policy: build
    networks:
      default:
        aliases: [fuseline]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    secrets: [fuseline_api_key]
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_ADMIN_PASSWORD:-${FUSELINE_ADMIN_KEY}}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fuseline.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/fuseline.json:/etc/grafana/dashboards/fuseline.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

secrets:
  fuseline_api_key:
    environment: FUSELINE_API_KEY

volumes:
  store:
  cache:
  prometheus:
