"""Taking OTLP exports over HTTP and gRPC, and decoding them into spans and log records.

`endpoint` and `grpc_server` take an export. `splitting` cuts it into spans without parsing them.
`messages` parses those a batch at a time, with `values` for their attributes, and writes the
response.
"""
