"""Worker processes that run generator functions and stream what they yield.

Workers are spawned, so each pool can import a different TransformerLens and the caller imports none.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from typing_extensions import Self

from harness.core.errors import UsageError
from harness.engine.checkout import import_from, prefer_checkout

Task = Callable[..., Iterator[Any]]


@dataclass(frozen=True)
class Event:
    tag: Any
    value: Any = None
    done: bool = False  # The task has ended; `value` is None.


class Pool:
    def __init__(self, workers: int, source: Path | None = None) -> None:
        """`source` is a folder that holds the `transformer_lens/` to import. The default is the checkout, if any."""
        self._size, self._source = workers, source
        self._queue: deque[tuple[Any, Task, tuple[Any, ...]]] = deque()
        self._processes: list[multiprocessing.process.BaseProcess] = []
        self._idle: list[Connection] = []
        self._busy: dict[Connection, Any] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="lenscheck-", ignore_cleanup_errors=True)

    def __enter__(self) -> Self:
        return self

    def _spawn(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._source, self._scratch.name))
        # Some of HF's models run their parts in the order of a set. All workers must agree on that order.
        with mock.patch.dict(os.environ, PYTHONHASHSEED="0"):
            process.start()
        theirs.close()
        self._processes.append(process)
        return ours

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            kill_tree(process.pid)
            process.join()
        self._scratch.cleanup()

    def submit(self, tag: Any, task: Task, *arguments: Any, urgent: bool = False) -> None:
        self._queue.insert(0 if urgent else len(self._queue), (tag, task, arguments))

    def call(self, task: Task, *arguments: Any, copies: int = 1) -> Any:
        """Run a task on an idle pool and return the last thing it yields. Copies make workers import side by side."""
        for _ in range(min(copies, self._size)):
            self.submit(None, task, *arguments)
        return [event.value for event in events(self) if not event.done][-1]

    def _dispatch(self) -> None:
        while self._queue and len(self._busy) < self._size:
            tag, task, arguments = self._queue.popleft()
            connection = self._idle.pop() if self._idle else self._spawn()
            connection.send((task, arguments))
            self._busy[connection] = tag

    def _receive(self, connection: Connection) -> Event:
        tag = self._busy[connection]
        try:
            kind, value = connection.recv()
        except (EOFError, OSError) as error:
            raise UsageError("a worker process died outside any case; is memory short?") from error
        if kind == "error":
            raise UsageError(value)
        if kind == "done":
            del self._busy[connection]
            self._idle.append(connection)
        return Event(tag, value, done=kind == "done")


def events(*pools: Pool) -> Iterator[Event]:
    """Yield until every pool is idle. More tasks may be submitted meanwhile."""
    while True:
        for pool in pools:
            pool._dispatch()
        owners = {connection: pool for pool in pools for connection in pool._busy}
        if not owners:
            return
        for connection in wait(list(owners)):
            assert isinstance(connection, Connection)
            yield owners[connection]._receive(connection)


def kill_tree(pid: int | None) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def follow_parent() -> None:
    """Leave interrupts to the parent, and exit if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def prepare_for_forking() -> None:
    """Call it before torch is imported. macOS's frameworks may not be used after a fork, and its BLAS uses one to
    spread work over threads."""
    if sys.platform == "darwin":
        os.environ.update(VECLIB_MAXIMUM_THREADS="1", OMP_NUM_THREADS="1")


def _serve(connection: Connection, source: Path | None, scratch: str) -> None:
    follow_parent()
    prepare_for_forking()
    tempfile.tempdir = scratch
    if source is None:
        prefer_checkout()
    else:
        import_from(source)
    while True:
        try:
            task, arguments = connection.recv()
        except EOFError:
            return
        try:
            for value in task(*arguments):
                connection.send(("value", value))
            connection.send(("done", None))
        except UsageError as error:
            connection.send(("error", str(error)))
        except Exception:
            connection.send(("error", f"harness error\n{traceback.format_exc()}"))
