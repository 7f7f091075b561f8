# Jaeger v2, all in one, keeping traces in memory: jaeger --config jaeger.yaml
# It listens on loopback only, unless JAEGER_HOST says otherwise.
service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [batch]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_OTLP_GRPC_PORT:-4317}
        max_recv_msg_size_mib: 64
      http:
        endpoint: ${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_OTLP_HTTP_PORT:-4318}
        max_request_body_size: 67108864

processors:
  batch:

exporters:
  jaeger_storage_exporter:
    trace_storage: memory

extensions:
  jaeger_storage:
    backends:
      memory:
        memory:
          max_traces: 100000
  jaeger_query:
    storage:
      traces: memory
    enable_tracing: false # or Jaeger's own traces crowd out the agent's
    http:
      endpoint: ${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_QUERY_HTTP_PORT:-16686}
    grpc:
      endpoint: ${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_QUERY_GRPC_PORT:-16685}
