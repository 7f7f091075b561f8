"""OctoHub's form of `POST /v1/completions`, served by an upstream that speaks Chat Completions.

The client sends only its new input, and names the completion that it continues. We read the
earlier messages from the store, and send the upstream the whole conversation.
"""
