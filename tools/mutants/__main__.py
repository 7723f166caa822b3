"""How many silent mutants of TransformerLens does lenscheck catch?  python -m tools.mutants [--count N] [--seed N]"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from harness.core.case import Case
from harness.core.options import Options, add_options, add_workers
from harness.engine.sandbox import quieten
from harness.engine.tasks import session_for
from harness.gate.imports import module_name
from harness.space.plan import REFERENCE_FAMILIES
from tools.mutants import drawing, judges
from tools.mutants.drawing import AREAS, Baseline, Silent
from tools.mutants.mutating import Mutant, prepare_to_mutate

FAMILIES = (
    "GPT2LMHeadModel",
    "T5ForConditionalGeneration",
    *(f"{name}ForCausalLM" for name in ["Llama", "Gemma2", "Granite", "GPTNeoX", "Bloom", "Phi3", "Mixtral", "Mamba2"]),
)

# Workers inherit these by forking.
_baselines: list[Baseline] = []
_old_complaints: set[str] = set()


def _each(work: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Generator[Any, None, None]:
    """In order, each in a fresh process, so that no mutant leaves anything behind for the next."""
    with multiprocessing.get_context("fork").Pool(workers, maxtasksperchild=1) as pool:
        yield from pool.imap(work, items)


def _if_silent(candidate: tuple[Mutant, list[int]]) -> Silent | None:
    return drawing.if_silent(candidate[0], [_baselines[index] for index in candidate[1]])


def _complaints_without_mutant(judge: str, options: Options, case: Case) -> tuple[set[str], dict[bytes, Any]]:
    return set(judges.JUDGES[judge](None, case, options)), judges.BASE_ANSWERS


def _first_new_complaint(judge: str, options: Options, silent: Silent) -> str | None:
    with contextlib.closing(judges.JUDGES[judge](silent.mutant, silent.case, options)) as complaints:
        return next((complaint for complaint in complaints if complaint not in _old_complaints), None)


def _prepare_to_fork(files: Iterable[Path]) -> None:
    prepare_to_mutate(module_name(file.relative_to(drawing.PACKAGE.parent)) for file in set(files))
    gc.freeze()


def draw_silent(keys: list[str], count: int, seed: int, workers: int, kept: Path | None) -> list[Silent]:
    """An equal share from each area. Where an area runs out, the later ones make up for it."""
    by_area: dict[str, list[Silent]] = pickle.loads(kept.read_bytes()) if kept and kept.exists() else {}
    for area in (area for area in AREAS if area not in by_area):
        if not _baselines:
            _take_baselines(keys, seed, workers)
        share = (count - sum(map(len, by_area.values()))) // (len(AREAS) - len(by_area))
        with contextlib.closing(_each(_if_silent, drawing.candidates(area, _baselines, seed), workers)) as tried:
            by_area[area] = list(itertools.islice(filter(None, tried), share))
        if kept:
            kept.write_bytes(pickle.dumps(by_area))
    return list(itertools.chain(*by_area.values()))


def _take_baselines(keys: list[str], seed: int, workers: int) -> None:
    _baselines[:] = itertools.chain(*_each(partial(drawing.baselines, seed=seed), keys, workers))
    _prepare_to_fork(file for baseline in _baselines for file, lines in baseline.executed.items() if lines)


def _simplest_case(key: str) -> Case:
    return session_for(Options()).architectures.origin(key).space(0).case({}).model_copy(update={"loader": "boot"})


def judged(judge: str, mutants: list[Silent], options: Options, workers: int) -> Iterator[str | None]:
    _prepare_to_fork(silent.mutant.file for silent in mutants)
    references = {key: _simplest_case(key) for key in REFERENCE_FAMILIES}
    cases = (references | {silent.case.architecture: silent.case for silent in mutants}).values()
    for complaints, answers in list(_each(partial(_complaints_without_mutant, judge, options), cases, workers)):
        _old_complaints.update(complaints)
        judges.BASE_ANSWERS.update(answers)
    return _each(partial(_first_new_complaint, judge, options), mutants, workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="silent mutants to draw (default: 200)")
    parser.add_argument("--judge", action="append", choices=judges.JUDGES, help="default: run and adapter_coverage")
    parser.add_argument("--drawn", type=Path, help="keep the mutants in this file, or take them from it if it exists")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="judge only every Nth mutant")
    add_options(parser.add_argument, "arch", "seed", "profile")
    add_workers(parser)
    arguments = parser.parse_args()
    given = Options.parsed(arguments)
    options, say = Options(seed=given.seed, profile=given.profile), partial(print, file=sys.stdout, flush=True)
    keys = session_for(Options(arch=(*(given.arch or FAMILIES), *REFERENCE_FAMILIES))).architectures.selected
    quieten()
    torch.set_num_threads(1)
    for key in keys:  # Once here, and not in every worker, HF imports each family's code.
        drawing.Trial(_simplest_case(key), False, "forward").run()
    mutants = draw_silent(keys, arguments.count, options.seed, arguments.workers, arguments.drawn)[:: arguments.every]
    areas = [drawing.area_of(silent.mutant.file) for silent in mutants]
    for judge in arguments.judge or ["run", "adapter_coverage"]:
        caught: Counter[str] = Counter()
        for silent, area, complaint in zip(
            mutants, areas, judged(judge, mutants, options, arguments.workers), strict=True
        ):
            caught[area] += complaint is not None
            verdict = (
                f"caught by {complaint}" if complaint else f"SURVIVED on {silent.case.architecture}, {silent.result}"
            )
            say(f"{judge}: {silent.mutant}\n    {verdict}")
        shares = ", ".join(f"{area} {caught[area]} of {total}" for area, total in Counter(areas).items())
        say(f"{judge} catches {caught.total()} of {len(mutants)}: {shares}")


if __name__ == "__main__":
    main()
