"""What TL says, in warnings and in its log. A sandbox silences both channels."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from logging.handlers import BufferingHandler


@contextlib.contextmanager
def listening() -> Iterator[list[str]]:
    heard: list[str] = []
    root, log = logging.getLogger(), BufferingHandler(capacity=10_000)
    log.setLevel(logging.WARNING)
    silenced, handlers, root.handlers = root.manager.disable, root.handlers, [log]
    logging.disable(logging.NOTSET)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            yield heard
    finally:
        root.handlers = handlers
        logging.disable(silenced)
    heard += [str(warning.message) for warning in warned] + [record.getMessage() for record in log.buffer]
