"""xdist scheduling that keeps an architecture's items on one worker, where they share models."""

import re

from xdist.scheduler import LoadScopeScheduling


class ByArchitecture(LoadScopeScheduling):
    def _split_scope(self, nodeid: str) -> str:
        match = re.search(r"(?:^|/)properties/(?:\w+/)?test_\w+\.py::test_\w+\[(.+)\]$", nodeid)
        return match[1] if match else nodeid
