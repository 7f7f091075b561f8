# docker compose -f collector-config/compose.yaml up
services:
  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: ["--config", "/etc/jaeger/jaeger.yaml"]
    environment:
      JAEGER_HOST: 0.0.0.0 # inside the container; the ports below keep it on the host's loopback
    volumes:
      - ./jaeger.yaml:/etc/jaeger/jaeger.yaml:ro
    ports:
      - 127.0.0.1:4317:4317 # OTLP over gRPC
      - 127.0.0.1:4318:4318 # OTLP over HTTP
      - 127.0.0.1:16686:16686 # the page and the query API
