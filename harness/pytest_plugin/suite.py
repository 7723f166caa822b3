"""The properties without a clone: `pytest -p harness.pytest_plugin --pyargs harness.pytest_plugin.suite`."""

from harness.pytest_plugin.identity import EveryProperty

every_property = EveryProperty()
