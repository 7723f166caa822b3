"""xdist scheduling that keeps an architecture's items on one worker, where they share models."""

from xdist.scheduler import LoadScopeScheduling

from harness.pytest_plugin.identity import architecture_of


class ByArchitecture(LoadScopeScheduling):
    def _split_scope(self, nodeid: str) -> str:
        return architecture_of(nodeid) or nodeid
