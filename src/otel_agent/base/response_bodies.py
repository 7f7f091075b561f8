"""Reading the body of an httpx2 response, up to a limit.

httpx2 decompresses the body a piece at a time.
"""

import io
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import httpx2


class Body(NamedTuple):
    """The bytes that were read of a body, and whether the limit cut it short."""

    data: bytes
    is_cut: bool

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


def read(response: "httpx2.Response", limit: int) -> Body:
    """Read the first `limit` bytes of a streamed response, after decompression."""
    body = io.BytesIO()
    for piece in response.iter_bytes():
        body.write(piece)
        if body.tell() > limit:
            return Body(body.getvalue()[:limit], is_cut=True)
    return Body(body.getvalue(), is_cut=False)


async def aread(response: "httpx2.Response", limit: int) -> Body:
    """Read the first `limit` bytes of an asynchronous client's response, as `read` does."""
    body = io.BytesIO()
    async for piece in response.aiter_bytes():
        body.write(piece)
        if body.tell() > limit:
            return Body(body.getvalue()[:limit], is_cut=True)
    return Body(body.getvalue(), is_cut=False)
