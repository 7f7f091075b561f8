"""Failing a replayed call as the recorded one failed, so that the program takes the same path."""

import sys
from collections.abc import AsyncIterator, Iterator

from otel_agent.rules.replay import Failure

_SECONDS_TO_CANCEL = 1  # beyond the time after which the program cancelled the recorded call


async def wait_to_be_cancelled(failure: Failure) -> None:
    """If the program's own timeout cancelled the recorded call, give it the time to do so again."""
    if not failure.error_name:
        import anyio  # it takes long to import

        await anyio.sleep(failure.seconds + _SECONDS_TO_CANCEL)


def error_of_httpx(failure: Failure, request: object) -> Exception:
    """Return the recorded error, in the library that the request belongs to."""
    library = sys.modules[type(request).__module__.partition(".")[0]]
    kind = getattr(library, failure.error_name, None)
    if not isinstance(kind, type) or not issubclass(kind, library.TransportError):
        kind = library.ReadTimeout if failure.is_timeout else library.ConnectError
    error: Exception = kind(failure.message, request=request)
    return error


def error_of_requests(failure: Failure) -> Exception:
    exceptions = sys.modules["requests.exceptions"]
    kind = exceptions.ReadTimeout if failure.is_timeout else exceptions.ConnectionError
    error: Exception = getattr(exceptions, failure.error_name, kind)(failure.message)
    return error


def error_of_botocore(failure: Failure, url: str) -> Exception:
    exceptions = sys.modules["botocore.exceptions"]
    kind = exceptions.ReadTimeoutError if failure.is_timeout else exceptions.EndpointConnectionError
    if failure.error_name in ("ConnectTimeoutError", "ConnectionClosedError"):
        kind = getattr(exceptions, failure.error_name)
    error: Exception = kind(endpoint_url=url)
    return error


def error_of_aiohttp(failure: Failure) -> Exception:
    aiohttp = sys.modules["aiohttp"]
    kind = aiohttp.ServerTimeoutError if failure.is_timeout else aiohttp.ClientOSError
    if failure.error_name == "ServerDisconnectedError":
        kind = aiohttp.ServerDisconnectedError
    error: Exception = kind(failure.message)
    return error


def error_of_dspy(failure: Failure, package: str) -> Exception:
    transports = sys.modules[package]
    fallback = TimeoutError if failure.is_timeout else ConnectionError
    error: Exception = getattr(transports, failure.error_name, fallback)(failure.message)
    return error


def then_raising(chunks: list[bytes], error: Exception) -> Iterator[bytes]:
    yield from chunks
    raise error


async def then_failing(
    chunks: list[bytes], failure: Failure, error: Exception
) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk
    await wait_to_be_cancelled(failure)
    raise error
