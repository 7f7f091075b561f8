"""The demo: `otel-agent demo` fills a store with something to look at, with no key or network.

Start reading at `command`. It traces the small real agent in `agent`, whose model is scripted.
Around that run, `week` adds a made-up week: `stories` says what happens in each conversation, and
`made_up_chat` turns that into spans.
"""
