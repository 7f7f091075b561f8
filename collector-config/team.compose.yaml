# export OTEL_AGENT_TOKEN=... POSTGRES_PASSWORD=...; docker compose -f collector-config/team.compose.yaml up --build
services:
  collector:
    image: jaegertracing/jaeger:2.12.0 # a Collector distribution
    command: ["--config", "/etc/collector.yaml"]
    environment:
      COLLECTOR_HOST: 0.0.0.0
      JAEGER_ENDPOINT: http://jaeger:4318
      EVALS_ENDPOINT: http://evals:3000
      OTEL_AGENT_TOKEN: ${OTEL_AGENT_TOKEN:?set it to a long secret}
    volumes:
      - ./collector.yaml:/etc/collector.yaml:ro
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: ["--config", "/etc/jaeger.yaml"]
    environment:
      JAEGER_HOST: 0.0.0.0
    volumes:
      - ./jaeger.yaml:/etc/jaeger.yaml:ro
    ports:
      - 127.0.0.1:16686:16686

  evals:
    build:
      context: ..
      dockerfile_inline: |
        FROM python:3.13-slim
        COPY pyproject.toml README.md LICENSE otel_agent.pth /source/
        COPY src /source/src
        COPY exporters /source/exporters
        RUN pip install --no-cache-dir '/source[postgres]'
        USER nobody
    command: ["otel-agent", "serve", "--host", "0.0.0.0"]
    environment:
      OTEL_AGENT_DB: postgresql://agent@postgres/agent
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it}
      OTEL_AGENT_TOKEN: ${OTEL_AGENT_TOKEN}
      OTEL_AGENT_JAEGER_URL: http://localhost:16686
    deploy:
      replicas: 2 # the name `evals` resolves to each of them
    ports:
      - 127.0.0.1:3000-3001:3000
    restart: unless-stopped
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: agent
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "agent"]
      interval: 2s
      retries: 30
    volumes:
      - data:/var/lib/postgresql/data

volumes:
  data:
