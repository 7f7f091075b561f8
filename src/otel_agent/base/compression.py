"""Decompressing HTTP bodies, and `zstd` from the standard library or its backport."""

import sys
import zlib
from collections.abc import Callable, Iterator

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["decompressor", "zstd"]

_PIECE_BYTES = 1 << 20
_DETECT_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def decompressor(content_encoding: str) -> Callable[[bytes], Iterator[bytes]] | None:
    """Return a function that decompresses each chunk of a body, or None if the body is plain.

    The function yields pieces of about 1 MiB, since a chunk can grow to thousands of times its
    size.
    """
    match content_encoding.strip().lower():
        case "gzip" | "deflate":
            return _Zlib().decompress
        case "zstd":
            return _Zstd().decompress
        case "br":
            return _Brotli().decompress
    return None


class _Zlib:
    """Decompresses a gzip or deflate body."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_DETECT_GZIP_OR_ZLIB)

    def decompress(self, data: bytes) -> Iterator[bytes]:
        while not self._stream.eof:
            piece = self._stream.decompress(data, _PIECE_BYTES)
            if not piece:
                return
            data = self._stream.unconsumed_tail
            yield piece


class _Zstd:
    """Decompresses a zstd body of any number of frames.

    A streamed body often has a frame for each event, and a ZstdDecompressor reads only one.
    """

    def __init__(self) -> None:
        self._frame = zstd.ZstdDecompressor()

    def decompress(self, data: bytes) -> Iterator[bytes]:
        while data or not self._frame.needs_input:
            yield self._frame.decompress(data, _PIECE_BYTES)
            data = b""
            if self._frame.eof:
                data = self._frame.unused_data
                self._frame = zstd.ZstdDecompressor()


class _Brotli:
    """Decompresses a Brotli body."""

    def __init__(self) -> None:
        import brotli  # HTTP clients only ask for this encoding when it is installed

        self._stream = brotli.Decompressor()

    def decompress(self, data: bytes) -> Iterator[bytes]:
        can_limit_output = hasattr(self._stream, "can_accept_more_data")  # since Brotli 1.2
        if not can_limit_output:
            yield self._stream.process(data)
            return
        piece = self._stream.process(data, output_buffer_limit=_PIECE_BYTES)
        while piece:
            yield piece
            piece = self._stream.process(b"", output_buffer_limit=_PIECE_BYTES)
