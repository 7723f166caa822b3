"""Speed, each figure as a ratio of two things measured in this run.  python -m tools.benchmark [--shard I/N]"""

import argparse
import contextlib
import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import psutil

from harness.core.files import read_model
from harness.core.results import Report
from harness.engine.shards import measured_keys, share

ROOT = Path(__file__).parent.parent
RELEASE_0_2 = "ca167ad"
FIRST_THREE = ["logit_scale", "dla_sum", "residual_directions"]
IMPORTS = "import transformer_lens.model_bridge, transformer_lens.factories.architecture_adapter_factory"
Measure = tuple[str, float, float]  # What, ours, theirs.


class Bench:
    def __init__(self, keys: list[str], seed: int, folder: Path) -> None:
        self._seed, self._folder = seed, folder
        # As globs, since a key that is named exactly must be available.
        self._selection = [f"--arch={key[:-1]}?" for key in keys]

    def _python(self, *arguments: str, source: Path = ROOT) -> tuple[float, str]:
        started, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(source)}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=self._folder, env=environment, capture_output=True, text=True)
        if done.returncode > 1:
            raise RuntimeError(done.stdout + done.stderr)
        if done.returncode:  # Shrinking a new finding takes time, so the reader must know of it.
            print(done.stdout, file=sys.stderr)
        return time.perf_counter() - started, done.stdout

    def _lenscheck(self, *arguments: str, source: Path = ROOT) -> float:
        return self._python("-m", "harness", *arguments, f"--seed={self._seed}", source=source)[0]

    @cached_property
    def _old_release(self) -> Path:
        archive = subprocess.run(["git", "archive", "--format=zip", RELEASE_0_2], cwd=ROOT, capture_output=True)
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(self._folder / "0.2")
        return self._folder / "0.2"

    @cached_property
    def _full_run(self) -> float:
        return self._lenscheck("run", *self._selection, "-n", "2")

    def releases(self) -> Iterator[Measure]:
        files = (self._old_release / "properties").glob("test_*.py")
        fifteen = [f"--property={file.stem.removeprefix('test_')}" for file in files]
        for profile in ("smoke", "ci"):
            arguments = ["run", *self._selection, *fifteen, f"--profile={profile}", "-n", "2"]
            old = self._lenscheck(*arguments, source=self._old_release)
            yield f"`{profile}`, 0.2's fifteen properties, against 0.2 (s)", self._lenscheck(*arguments), old
        yield "`ci`, all properties, against 0.2's fifteen (s)", self._full_run, old

    def workers(self) -> Iterator[Measure]:
        yield "`ci`, two workers against one (s)", self._full_run, self._lenscheck("run", *self._selection, "-n", "1")

    def throughput(self, suite: Path) -> Iterator[Measure]:
        """`suite` prints its architectures on one line, and then its checks a second. Start-up is left out."""
        *_, keys, plain = self._python(str(suite.resolve()))[1].splitlines()
        chosen = [*(f"--arch={key}" for key in keys.split()), *(f"--property={name}" for name in FIRST_THREE)]
        self._lenscheck("run", *chosen, "--json=report.json", "-n", "1")
        report = read_model(self._folder / "report.json", Report, "JSON report")
        rate = sum(result.examples for result in report.results) / sum(c.seconds for c in report.coverage)
        yield "Checks a second, first three properties, against a plain suite", rate, float(plain)

    def _gate(self, changed_file: str, *arguments: str) -> float:
        package = Path(str(getattr(find_spec("transformer_lens"), "origin", ""))).parent
        for side in ("base", "head"):
            shutil.copytree(package, self._folder / side / package.name, dirs_exist_ok=True)
        with (self._folder / "head" / package.name / changed_file).open("a") as file:
            file.write("HARMLESS = 1\n")
        return self._lenscheck("gate", "--base=base", "--head=head", "--out=gate", "-n", "2", *arguments)

    def adapter_gate(self) -> Iterator[Measure]:
        importing = statistics.median(self._python("-c", IMPORTS)[0] for _ in range(3))
        gate = self._gate("model_bridge/supported_architectures/arcee.py")
        yield "Gate on a one-adapter change, against importing TL (s)", gate, importing

    def shared_gate(self) -> Iterator[Measure]:
        gate = self._gate("hook_points.py", *self._selection)
        yield "Gate on a change to shared code, against one run (s)", gate, self._full_run

    def memory(self) -> Iterator[Measure]:
        peak = 0
        with ThreadPoolExecutor() as thread:
            running = thread.submit(self._lenscheck, "fuzz", *self._selection, "--time=1200", "-n", "1")
            while wait([running], timeout=0.5).not_done:
                with contextlib.suppress(psutil.NoSuchProcess):
                    peak = max([peak, *(child.memory_info().rss for child in psutil.Process().children(True))])
            running.result()
        yield "Largest process in 20 minutes of `fuzz`, against the limit (MB)", peak / 1e6, 1500


def main() -> None:
    parts = ["releases", "workers", "adapter_gate", "shared_gate", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard", default="1/1", help="a share of the architectures (default: all, for some hours)")
    parser.add_argument("--seed", type=int, default=101)
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--plain-suite", type=Path, help="a hand-written suite to compare checks a second with")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(share(measured_keys(), *map(int, arguments.shard.split("/"))), arguments.seed, Path(folder))
        measures = [getattr(bench, part)() for part in arguments.only or parts]
        measures += [bench.throughput(arguments.plain_suite)] if arguments.plain_suite else []
        print("| Measure | lenscheck | Against | Ratio |\n|---|---|---|---|")
        for what, ours, theirs in (row for rows in measures for row in rows):
            print(f"| {what} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
