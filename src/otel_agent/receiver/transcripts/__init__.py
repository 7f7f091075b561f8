"""Importing the transcripts that coding agents keep on disk.

Each format is one module, which tells a `Thread` what happened. That makes the same spans as any
other source does. `importing` finds the files, and writes the spans with the store's own writer.
"""
