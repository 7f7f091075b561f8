"""zstd from the standard library or its backport, and HTTP content encodings."""

import sys
import zlib
from collections.abc import Callable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["decompressor", "zstd"]


def decompressor(content_encoding: str) -> Callable[[bytes], bytes] | None:
    """A function from each piece of a body to its plain bytes; None if the body is plain already."""
    match content_encoding.strip().lower():
        case "gzip" | "deflate":
            return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress
        case "zstd":
            return _Frames().decompress
        case "br":
            import brotli  # HTTP clients only ask for this encoding when it is installed

            process: Callable[[bytes], bytes] = brotli.Decompressor().process
            return process
    return None


class _Frames:
    """A streamed zstd body is often a frame per event, and a ZstdDecompressor reads only one."""

    def __init__(self) -> None:
        self._frame = zstd.ZstdDecompressor()

    def decompress(self, data: bytes) -> bytes:
        plain = self._frame.decompress(data)
        while self._frame.eof:
            rest, self._frame = self._frame.unused_data, zstd.ZstdDecompressor()
            plain += self._frame.decompress(rest)
        return plain
