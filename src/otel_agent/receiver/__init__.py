"""The receiver: it stores the spans and log records of other libraries and processes.

Start with `ingest`, which puts one batch into the store. A batch comes from `otlp`, which serves
OTLP over HTTP and gRPC, or from `exporter`, inside an application that wires up its own tracing.

`translation` rewrites each span in the current GenAI conventions, with one module in `dialects`
for each sender. `row_maker` and `billing` turn the result into rows. `log_records` and
`message_events` make spans out of log records. `continuations` and the `call_` modules find which
call goes on from which, and `joined_traces` moves such calls into one trace.
"""
