"""Tell from a response's headers that a gateway answered from its own cache.

Such an answer repeats the usage of the first one, but no model ran and nobody is billed.
"""

from collections.abc import Mapping

_STATUS_HEADERS = frozenset(
    {
        "cf-aig-cache-status",  # Cloudflare
        "helicone-cache",
        "x-portkey-cache-status",
        "x-openrouter-cache-status",
        "x-tfy-cache-status",  # TrueFoundry
        "x-bt-cached",  # Braintrust
        "x-cache-status",  # Kong and nginx
        "x-cache",  # Varnish, Squid and CloudFront
    }
)
_HITS = ("hit", "semantic hit")
_LITELLM_HEADER = "x-litellm-cache-key"  # it is sent only with a hit


def is_hit(headers: Mapping[str, str]) -> bool:
    """Whether these headers say that the response came from a gateway's cache."""
    for given_name, value in headers.items():
        header = given_name.lower()
        if header in _STATUS_HEADERS and value.lower().startswith(_HITS):
            return True
        if header == _LITELLM_HEADER and value:
            return True
    return False
