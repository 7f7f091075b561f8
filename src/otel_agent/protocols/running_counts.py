"""Combines the usage that several events of one stream report."""

from otel_agent.protocols.lenient_json import Object


def updated(earlier: Object, later: Object) -> Object:
    """Return the earlier counts with the later ones on top, also in nested objects.

    Running counts never fall. So a later zero or null is a gateway's filler, and erases nothing.
    """
    if not earlier:
        return later
    counts = dict(earlier)
    for key, value in later.items():
        before = earlier.get(key)
        if type(value) is dict and type(before) is dict:
            counts[key] = updated(before, value)
        elif value or before is None:
            counts[key] = value
    return counts
