"""Export spans over OTLP, with our queue in front of OpenTelemetry's own exporter.

`processor` puts each finished span into the queue, and the queue hands batches to `sender`.
`transports` sets up the official exporter for HTTP or gRPC, and `exporter_log` reads its log.
"""
