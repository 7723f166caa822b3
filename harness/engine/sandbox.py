"""Evaluation in a forked child, so that a hang, a hard exit or a memory hog is a finding and not the end."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import json
import logging
import mmap
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, Self

import psutil
import torch
import tqdm
import transformers

from harness.checking.claims import Claim
from harness.checking.evaluate import BUILDING_HF, Step, evaluate
from harness.core.case import Case
from harness.core.results import Verdict
from harness.engine.pool import follow_parent, kill_tree
from harness.models.origins import Origin

MEMORY_LIMIT = 2**30
"""Bytes that checking a drawn model may add to the process."""

_NOTE_SIZE = 512


class Sandbox:
    def __init__(self, origin: Origin, claims: dict[str, Claim], timeout: float) -> None:
        self._origin, self._claims = origin, claims
        self._timeout = timeout if origin.has_drawn_weights else 20 * timeout
        self._note = mmap.mmap(-1, _NOTE_SIZE)  # The step that the child is on; it outlives the child.
        self._child: psutil.Process | None = None

    def __enter__(self) -> Self:
        self._scratch = tempfile.mkdtemp(prefix="lenscheck-")
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def __call__(self, case: Case, names: Sequence[str]) -> dict[str, Verdict]:
        fatal: dict[Step, str] = {}
        while True:
            outcome = self._attempt(case, names, fatal)
            if isinstance(outcome, dict):
                return outcome
            step = self._current_step()
            if step == BUILDING_HF or step in fatal:
                return dict.fromkeys(names, Verdict(rejected=f"the process {outcome} while HF alone was running"))
            fatal[step] = outcome

    def _current_step(self) -> Step:
        name, mode = json.loads(self._note[:].rstrip(b"\0") or b'["", "raw"]')
        return name, mode

    def _attempt(self, case: Case, names: Sequence[str], fatal: dict[Step, str]) -> dict[str, Verdict] | str:
        """The verdicts, or how the child came to its end."""
        if self._child and self._child.memory_info().rss > self._memory_ceiling - 0.7 * MEMORY_LIMIT:
            self._stop()  # What earlier cases left behind must not count against this one.
        child = self._child or self._start()
        self._connection.send((case, names, fatal))
        note, since = self._note[:], time.monotonic()
        while not self._connection.poll(0.05):
            if self._note[:] != note:
                note, since = self._note[:], time.monotonic()
            if time.monotonic() - since > self._timeout:
                self._stop()
                return "hung"
            if self._origin.has_drawn_weights and child.memory_info().rss > self._memory_ceiling:
                self._stop()
                return "ran out of memory"
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._stop()
            return f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    def _start(self) -> psutil.Process:
        self._connection, theirs = multiprocessing.Pipe()
        self._memory_ceiling = psutil.Process().memory_info().rss + MEMORY_LIMIT
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # About threads and fork.
            pid = os.fork()
        if pid == 0:
            try:
                self._connection.close()
                self._serve(theirs)
            finally:
                os._exit(1)
        theirs.close()
        self._child = psutil.Process(pid)
        return self._child

    def _stop(self) -> int:
        if self._child is None:
            return 0
        pid, self._child = self._child.pid, None
        kill_tree(pid)
        self._connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _serve(self, connection: Connection) -> None:
        gc.freeze()  # Otherwise each collection walks, and so copies, all that the parent imported.
        gc.set_threshold(50_000, 5, 5)
        follow_parent()
        faulthandler.disable()
        tempfile.tempdir = self._scratch
        quieten()
        sys.addaudithook(_forbid_installs)
        torch.set_num_threads(1)
        # oneDNN compiles a kernel for each new shape, which tiny models never repay.
        with torch.backends.mkldnn.flags(enabled=False), contextlib.suppress(EOFError):
            while True:
                case, names, fatal = connection.recv()
                try:
                    verdicts = evaluate(self._origin, self._claims, case, names, fatal, self._announce)
                except Exception:  # Our own crash must not read as the adapter's.
                    verdicts = dict.fromkeys(names, Verdict(harness_error=traceback.format_exc(limit=-4)))
                connection.send(verdicts)

    def _announce(self, step: Step) -> None:
        self._note[:] = json.dumps(step).encode().ljust(_NOTE_SIZE, b"\0")


def quieten() -> None:
    """Thousands of models would bury the report in their loading notices."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    tqdm.tqdm.set_lock(threading.RLock())  # Its default lock is a semaphore that a killed child would leak.
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115


def _forbid_installs(event: str, arguments: tuple[Any, ...]) -> None:
    """TL runs `pip install torchvision` when a multimodal checkpoint has no processor, and shrugs if it fails."""
    if event == "subprocess.Popen" and {"pip", "install"} <= set(map(str, arguments[1])):
        raise PermissionError("lenscheck installs nothing")
