# A Collector that sends every span both to Jaeger and to `otel-agent serve`: jaeger --config collector.yaml
service:
  pipelines:
    traces:
      receivers: [otlp]
      # No batch processor: it would acknowledge spans that a full queue then drops.
      processors: [memory_limiter]
      exporters: [otlphttp/jaeger, otlphttp/evals]
    logs: # coding agents report their work as logs, which Jaeger does not take
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlphttp/evals]
    metrics: # Gemini CLI prints an error if they are refused
      receivers: [otlp]
      exporters: [nop]
  telemetry:
    metrics:
      level: none

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_GRPC_PORT:-4317}
        max_recv_msg_size_mib: 64
      http:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_HTTP_PORT:-4318}
        max_request_body_size: 67108864

processors:
  memory_limiter: # over this, senders are told to try again
    check_interval: 1s
    limit_mib: 1024

exporters:
  nop:
  otlphttp/jaeger:
    endpoint: ${env:JAEGER_ENDPOINT}
    retry_on_failure: &for-ever
      initial_interval: 1s
      max_interval: 15s
      max_elapsed_time: 0
    sending_queue: &queue
      queue_size: 20000 # requests
      num_consumers: 4
  otlphttp/evals:
    endpoint: ${env:EVALS_ENDPOINT} # one server, or a load balancer in front of several
    headers:
      Authorization: Bearer ${env:OTEL_AGENT_TOKEN}
    retry_on_failure: *for-ever
    sending_queue: *queue
