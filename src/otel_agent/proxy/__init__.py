"""`otel-agent proxy`: a server between any client and its provider, which records what passes.

Start with `gateway`, which checks who is asking, and then `relay`, which forwards one HTTP request
to the upstream that `routing` picks. The proxy has no recording code of its own: the hook in its
HTTP client records each call, as it would in any program.

`admin`, `keys`, `keyring`, `usage_reports` and `stored_calls` are the admin API and the keys that
it issues. `memory` bounds what recording may hold, and `octohub` serves OctoHub's form of call.
`coding_agents` reads the headers of Claude Code and Codex.
"""
