# The server on the CPU, with Prometheus and Grafana. docs/deployment.md is the manual.
name: gpt2-server

services:
  server:
    image: gpt2-server:cpu
    pull_policy: build
    build:
      context: .
      target: cpu
    env_file:
      - path: .env # any GPT2_ setting
        required: false
    environment:
      GPT2_MODEL: # these two may also come from the shell
      GPT2_API_KEY:
      GPT2_HOST: 0.0.0.0
      GPT2_ALLOWED_HOST: server ${GPT2_ALLOWED_HOST:-} # Prometheus calls it "server"; other names are refused
      GPT2_PORT: 8000 # in the container; your own GPT2_PORT moves the published port
    ports:
      - 127.0.0.1:${GPT2_PORT:-8000}:8000
    volumes:
      - cache:/cache
    tmpfs:
      - /tmp
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 35s # longer than GPT2_GRACE_SECONDS
    restart: unless-stopped
    logging:
      driver: local # rotates, and the server logs a line a request

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      # Anyone who can reach the port may look. Nobody can log in, so there is no password to change.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gpt2-server.json
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
