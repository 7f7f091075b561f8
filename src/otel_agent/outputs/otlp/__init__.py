"""Exporting OTLP, as the standard `OTEL_EXPORTER_OTLP_*` and `OTEL_BSP_*` variables say.

We do not use OpenTelemetry's exporters. Each of their releases pins the SDK and pulls in the newest protobuf, so
installing them upgrades the program's packages. They also ignore a partial success, and drop a batch that is told
to wait.
"""
