"""Every speed target, each as a ratio of two things measured in this run.  python -m tools.benchmark"""

import argparse
import contextlib
import gc
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import transformer_lens

from harness.checking.claims import PROPERTIES
from harness.core.options import Options
from harness.core.results import Report
from harness.engine.sandbox import quieten
from harness.engine.session import Session
from harness.models.inputs import inputs_for
from harness.models.origins import ModelOrigin
from harness.space.plan import covering_rows, plan, random_rows

FIRST_THREE = ["logit_scale", "dla_sum", "residual_directions"]
SAMPLE = ["Qwen3ForCausalLM", "GPTJForCausalLM", "Starcoder2ForCausalLM", "MixtralForCausalLM"]
CLI = ["-m", "harness", "run"]
PYTEST = ["-m", "pytest", str(PROPERTIES), "-q", "-p", "no:cacheprovider"]
Measure = tuple[str, str, str, float, str]  # What, ours, theirs, ratio, target.


class Bench:
    def __init__(self, keys: list[str], seed: int, folder: Path) -> None:
        self.keys, self.seed, self.folder = keys, seed, folder
        self.selection = [f"--arch={key}" for key in keys]
        self.session = Session(Options(no_known=True))

    def timed(self, *arguments: str, **variables: str) -> float:
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        if done.returncode > 1:
            raise RuntimeError(done.stdout + done.stderr)
        return time.perf_counter() - started

    def run(self, front: list[str], options: list[str], workers: int) -> tuple[Report, float]:
        seconds = self.timed(*front, *options, f"--seed={self.seed}", "--json=report.json", "-n", str(workers))
        return Report.model_validate_json((self.folder / "report.json").read_text()), seconds

    def throughput(self, label: str, names: list[str], examples: int, target: str) -> Iterator[Measure]:
        """Both sides leave out start-up, which would otherwise measure the sample's size."""
        log = self.folder / f"{examples}.log"
        job = {
            "architectures": self.keys,
            "properties": names,
            "examples": examples,
            "seed": self.seed,
            "log": str(log),
        }
        suite = str(Path(__file__).with_name("plain_suite.py"))
        self.timed("-m", "pytest", suite, "-p", "no:cacheprovider", LENSCHECK_BENCHMARK=json.dumps(job))
        checks, seconds = np.loadtxt(log).sum(0)
        for front_name, front in (("CLI", CLI), ("pytest", PYTEST)):
            report, _ = self.run(front, self.selection + [f"--property={name}" for name in names], workers=0)
            rate = sum(r.examples for r in report.results) / sum(c.seconds for c in report.coverage)
            plain = checks / seconds
            yield (
                f"Checks a second, {label}, {front_name}",
                f"{rate:.1f}",
                f"{plain:.1f}",
                rate / plain,
                target,
            )

    def floor(self) -> Iterator[Measure]:
        ours = bare = 0.0
        for key in self.keys:
            with self.session.sandbox(key) as (origin, sandbox), torch.no_grad():
                space = origin.space(self.seed)
                cases = [space.case(row) for row in plan(space, "ci", self.seed)]
                runnable = [case for case in cases if all(sandbox(case, ["builds"])["builds"].outcomes)]
                assert isinstance(origin, ModelOrigin)
                for warm, case in enumerate(runnable[:2] + runnable):
                    started = time.perf_counter()
                    sandbox(case, FIRST_THREE)
                    middle = time.perf_counter()
                    model, inputs = origin.build(case), inputs_for(case, "input_ids", 16, False)
                    model(inputs.x)
                    bridge = origin.wrap(model, case)
                    bridge.enable_compatibility_mode(**case.processing)
                    bridge.run_with_cache(inputs.x)
                    if warm >= 2:
                        ours, bare = ours + middle - started, bare + time.perf_counter() - middle
        yield (
            "Time for a case, first three, against the floor",
            f"{ours:.1f} s",
            f"{bare:.1f} s",
            ours / bare,
            "≤ 1.25",
        )

    def covering(self) -> Iterator[Measure]:
        designed, drawn = [], []
        for key in self.keys:
            knobs = self.session.architectures.origin(key).space(self.seed).knobs
            designed.append(len(list(covering_rows(knobs, np.random.default_rng(self.seed), all_values=False))))
            values = [(name, value) for name, knob in knobs.items() for value in range(knob.common)]
            missing = {(a, b) for a, b in itertools.combinations(values, 2) if a[0] != b[0]}
            needed = 0
            for row in random_rows(knobs, 400, self.seed):
                needed += bool(missing)
                missing -= set(itertools.combinations(row.items(), 2))
            drawn.append(needed)
        ours, theirs = statistics.mean(designed), statistics.mean(drawn)
        yield "Models to cover all pairs", f"{ours:.0f}", f"{theirs:.0f}", ours / theirs, "≤ 0.5"

    def workers(self, shard: str) -> Iterator[Measure]:
        for front_name, front in (("CLI", CLI), ("pytest", PYTEST)):
            one, two = (self.run(front, [f"--shard={shard}"], workers)[1] for workers in (1, 2))
            label = f"Two workers against one, shard {shard}, {front_name}"
            yield label, f"{two:.0f} s", f"{one:.0f} s", one / two, "≥ 1.8"

    def scaling(self) -> Iterator[Measure]:
        """`deep` runs more than ten times the cases of `smoke`."""
        paces, peaks = [], []
        for profile in ("deep", "smoke"):
            with ThreadPoolExecutor() as thread:
                running = thread.submit(self.run, CLI, [self.selection[0], f"--profile={profile}"], workers=1)
                peaks.append(_peak_memory(running) / 1e6)
            (coverage,) = running.result()[0].coverage
            paces.append(coverage.seconds / coverage.drawn)
        (slow, quick), (large, small) = paces, peaks
        yield "Time for a case, `deep` against `smoke`", f"{slow:.2f} s", f"{quick:.2f} s", slow / quick, "≤ 1"
        yield "A worker's peak memory, the same", f"{large:.0f} MB", f"{small:.0f} MB", large / small, "≤ 1"

    def latency(self) -> Iterator[Measure]:
        statement = "import transformer_lens.model_bridge, transformer_lens.factories.architecture_adapter_factory"
        importing = statistics.median(self.timed("-c", statement) for _ in range(3))
        for side in ("base", "head"):
            shutil.copytree(
                Path(transformer_lens.__file__).parent,
                self.folder / side / "transformer_lens",
                ignore=shutil.ignore_patterns("__pycache__"),
            )
        with (self.folder / "head/transformer_lens/model_bridge/supported_architectures/starcoder2.py").open(
            "a"
        ) as file:
            file.write("HARMLESS = 1\n")
        gate = self.timed("-m", "harness", "gate", "--base=base", "--head=head", f"--seed={self.seed}", "--out=gate")
        yield (
            "Gate on a one-adapter change, against the import",
            f"{gate:.1f} s",
            f"{importing:.1f} s",
            gate / importing,
            "≤ 4",
        )
        helping = statistics.median(self.timed("-m", "harness", "--help") for _ in range(5))
        yield (
            "`lenscheck --help`, against the import",
            f"{helping:.2f} s",
            f"{importing:.1f} s",
            helping / importing,
            "≤ 0.05",
        )


def _peak_memory(running: Future[Any]) -> int:
    """The most bytes that any one process below this one held."""
    peak = 0
    while wait([running], timeout=0.2).not_done:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max([peak, *(child.memory_info().rss for child in psutil.Process().children(recursive=True))])
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", action="append", help="registry keys of text decoders (default: a sample of four)")
    parser.add_argument("--seed", type=int, default=101)
    parser.add_argument("--full", action="store_true", help="compare worker counts on every architecture (two hours)")
    parts = ["three", "all", "floor", "covering", "workers", "scaling", "latency"]
    parser.add_argument("--only", action="append", choices=parts)
    arguments = parser.parse_args()
    out = sys.stdout
    quieten()
    torch.set_num_threads(1)
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.arch or SAMPLE, arguments.seed, Path(folder))
        measures = {
            "three": bench.throughput("first three", FIRST_THREE, 15, "≥ 2.5"),
            "all": bench.throughput("all properties", bench.session.properties, 5, "≥ 5"),
            "floor": bench.floor(),
            "covering": bench.covering(),
            "workers": bench.workers("1/1" if arguments.full else "8/12"),
            "scaling": bench.scaling(),
            "latency": bench.latency(),
        }
        print("| Measure | lenscheck | Against | Ratio | Target |\n|---|---|---|---|---|", file=out)
        for name in arguments.only or measures:
            for what, ours, theirs, ratio, target in measures[name]:
                print(f"| {what} | {ours} | {theirs} | {ratio:.3g} | {target} |", file=out, flush=True)


if __name__ == "__main__":
    main()
