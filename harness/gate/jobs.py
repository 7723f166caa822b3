"""Running many examinations at once, on a pool for each side.

An examination is a generator. It yields the jobs that it needs next, and is sent their results.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from harness.engine.pool import Pool, Task, events

T = TypeVar("T")
BASE, HEAD = 0, 1


@dataclass(frozen=True)
class Job:
    side: int
    task: Task
    arguments: tuple[Any, ...]


Steps = Generator[list[Job], list[Any], T]


def on_both(task: Task, *arguments: Any) -> list[Job]:
    return [Job(side, task, arguments) for side in (BASE, HEAD)]


def run_all(pools: Sequence[Pool], examinations: Sequence[Steps[T]]) -> Iterator[T]:
    """Yield what each returns as it ends. A job's result is the last thing that its task yields."""
    results: dict[int, list[Any]] = {}
    unfinished: dict[int, int] = {}

    def submit(index: int, jobs: list[Job], urgent: bool) -> None:
        results[index], unfinished[index] = [None] * len(jobs), len(jobs)
        for place, job in enumerate(jobs):
            pools[job.side].submit((index, place), job.task, *job.arguments, urgent=urgent)

    for index, steps in enumerate(examinations):
        submit(index, next(steps), urgent=False)
    for event in events(*pools):
        index, place = event.tag
        if not event.done:
            results[index][place] = event.value
            continue
        unfinished[index] -= 1
        if not unfinished[index]:
            try:  # What has begun goes first, so that results come early and few are held in memory.
                submit(index, examinations[index].send(results.pop(index)), urgent=True)
            except StopIteration as ended:
                yield ended.value
