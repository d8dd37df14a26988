# `docker compose up --build` runs the whole demo stack. The dashboard is at http://127.0.0.1:3000.
name: bidsight

x-bidsight: &bidsight
  build: {context: ., target: serve}
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    # The default is no secret. Set your own before you open a port to other machines.
    BIDSIGHT_TOKEN: ${BIDSIGHT_TOKEN:-demo}
    BIDSIGHT_REDIS: redis://redis:6379
    # Demo clicks come at once. With real traffic, remove this line to use the bundle's window.
    BIDSIGHT_ATTRIBUTION_WINDOW: 10s
  depends_on:
    model: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  model:
    build: {context: ., target: train}
    command: [demo, --train-only, --out, /models/model]
    volumes: ["models:/models"]

  service:
    <<: *bidsight
    command: [serve, --workers, "2", --no-learner]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/models:ro"]

  learner:
    <<: *bidsight
    command: [learn]
    healthcheck: {disable: true}
    volumes: ["models:/models:ro", "state:/state"]

  traffic:
    <<: *bidsight
    command: [demo, traffic, "http://service:8000"]
    healthcheck: {disable: true}
    depends_on:
      service: {condition: service_healthy}

  redis:
    image: redis:7.2-alpine
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30
    volumes: ["redis:/data"]

  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./service/monitoring:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:11.2.0
    restart: unless-stopped
    environment:
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/bidsight.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./service/monitoring/grafana/dashboards:/etc/grafana/dashboards:ro
      - ./service/monitoring/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./service/monitoring/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro

volumes:
  models:
  prometheus:
  redis:
  state:
