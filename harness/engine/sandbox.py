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

import psutil
import torch
import tqdm
import transformers
from typing_extensions import Self

from harness.checking.claims import Claim
from harness.checking.dismissal import evaluate
from harness.checking.evaluate import BUILDING_HF, Evaluator, Stage
from harness.core.case import Case
from harness.core.outcomes import Kind, Verdict
from harness.core.refusals import Refusal
from harness.engine.adapter_lines import AdapterLines
from harness.engine.pool import follow_parent, kill_tree
from harness.models.origins import Origin

MEMORY_LIMIT = 2**30
"""Bytes that checking a drawn model may add to the process."""

_NOTE_SIZE = 512


class _Stopwatch:
    """Leaves out the time in which a process only waits for a core, so that a busy machine gives no false hang."""

    def __init__(self, process: psutil.Process) -> None:
        self._process, self._seconds, self._last = process, 0.0, self._clocks(process)

    @staticmethod
    def _clocks(process: psutil.Process) -> tuple[float, float]:
        return time.monotonic(), sum(process.cpu_times()[:2])

    def seconds(self) -> float:
        (wall, cpu), self._last = self._last, self._clocks(self._process)
        is_runnable = self._process.status() == psutil.STATUS_RUNNING
        self._seconds += self._last[1] - cpu if is_runnable else self._last[0] - wall
        return self._seconds


class Sandbox:
    def __init__(self, origin: Origin, claims: dict[str, Claim], refusals: Sequence[Refusal], timeout: float) -> None:
        self._origin, self._claims, self._refusals = origin, claims, refusals
        self._timeout = timeout if origin.has_drawn_weights else 20 * timeout
        self._note = mmap.mmap(-1, _NOTE_SIZE)  # The stage that the child is on; it outlives the child.
        self._child: psutil.Process | None = None
        self.lines: AdapterLines | None = None  # Set it before the first case to learn which of them run.

    def __enter__(self) -> Self:
        self._scratch = tempfile.mkdtemp(prefix="lenscheck-")
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def __call__(self, case: Case, names: Sequence[str], scrutinise: bool = False) -> dict[str, Verdict]:
        fatal: dict[Stage, str] = {}
        while True:
            ending = self._attempt((case, names, scrutinise, fatal))
            if isinstance(ending, dict):
                return ending
            stage = self._current_stage()
            if stage in fatal:
                return dict.fromkeys(names, Verdict.of(Kind.ERROR, f"the process {ending} between two properties"))
            if stage == BUILDING_HF:
                return dict.fromkeys(
                    names, Verdict.of(Kind.REJECTED, f"the process {ending} while HF alone was running")
                )
            fatal[stage] = ending

    def _current_stage(self) -> Stage:
        name, mode = json.loads(self._note[:].rstrip(b"\0") or b'["", "raw"]')
        return name, mode

    def _attempt(self, request: tuple[Case, Sequence[str], bool, dict[Stage, str]]) -> dict[str, Verdict] | str:
        """The verdicts, or how the child came to its end."""
        if self._child and self._child.memory_info().rss > self._memory_ceiling - 0.7 * MEMORY_LIMIT:
            self._stop()  # What earlier cases left behind must not count against this one.
        child = self._child or self._start()
        self._connection.send(request)
        note, watch = self._note[:], _Stopwatch(child)
        while not self._connection.poll(0.05):
            if self._note[:] != note:
                note, watch = self._note[:], _Stopwatch(child)
            if watch.seconds() > self._timeout:
                self._stop()
                return "hung"
            if self._origin.has_drawn_weights and child.memory_info().rss > self._memory_ceiling:
                self._stop()
                return "ran out of memory"
        try:
            verdicts, patched_hf, ran = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._stop()
            return f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        if self.lines:
            self.lines.note(ran)
        if patched_hf:  # The next case must meet HF as a user's fresh process does.
            self._stop()
        return verdicts

    def _start(self) -> psutil.Process:
        self._connection, theirs = multiprocessing.Pipe()
        self._memory_ceiling = psutil.Process().memory_info().rss + MEMORY_LIMIT
        sys.stdout.flush()  # Otherwise the child writes what is buffered a second time.
        with warnings.catch_warnings():  # About threads and fork.
            warnings.simplefilter("ignore", DeprecationWarning)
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
        if self._origin.has_drawn_weights:
            torch.set_num_threads(1)
            self._answer(connection)
        else:
            # Real weights repay more cores. OpenMP hangs in a thread that used it before the fork, so take a new one.
            thread = threading.Thread(target=self._answer, args=(connection,))
            thread.start()
            thread.join()

    def _answer(self, connection: Connection) -> None:
        # oneDNN compiles a kernel for each new shape, which tiny models never repay.
        with torch.backends.mkldnn.flags(enabled=not self._origin.has_drawn_weights), contextlib.suppress(EOFError):
            while True:
                case, names, scrutinise, fatal = connection.recv()
                evaluator = Evaluator(self._origin, self._claims, self._refusals, fatal, self._announce)
                with contextlib.ExitStack() as watching:
                    ran = watching.enter_context(self.lines.watched()) if self.lines else {}
                    try:
                        verdicts = evaluate(evaluator, case, names, scrutinise)
                    except Exception:  # Our own crash must not read as the adapter's.
                        verdicts = dict.fromkeys(names, Verdict.of(Kind.ERROR, traceback.format_exc(limit=-4)))
                connection.send((verdicts, evaluator.patched_hf, ran))

    def _announce(self, stage: Stage) -> None:
        self._note[:] = json.dumps(stage).encode().ljust(_NOTE_SIZE, b"\0")


def quieten() -> None:
    """Thousands of models would bury the report in their loading notices."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    tqdm.tqdm.set_lock(threading.RLock())  # Its default lock is a semaphore that a killed child would leak.
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
