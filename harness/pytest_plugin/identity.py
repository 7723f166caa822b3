"""How our items are asked for, and how they are told from a project's own tests."""

import re

SUITE = "lenscheck"
_NODE_ID = re.compile(rf"(?:^{SUITE}|(?:^|/)properties/(?:\w+/)?test_\w+\.py)::test_\w+\[(.+)\]$")


class EveryProperty:
    """In a test module, an instance stands for one item for each selected property and architecture."""


def architecture_of(nodeid: str) -> str | None:
    match = _NODE_ID.search(nodeid)
    return match[1] if match else None
