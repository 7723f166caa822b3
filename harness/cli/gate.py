"""`lenscheck gate`."""

import argparse
import dataclasses
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from harness.cli.progress import Ticker
from harness.core.errors import UsageError
from harness.core.files import require_apart
from harness.core.options import Options, add_options, add_workers
from harness.core.results import ArchitectureReport, Gate, Report
from harness.engine import tasks
from harness.engine.pool import Pool, events
from harness.engine.recorder import Recorder
from harness.engine.shards import dearest_first, share
from harness.findings.ledger import Ledger, ledger_for
from harness.gate import sources
from harness.gate.changes import changed_files
from harness.gate.comparison import Side, compare
from harness.gate.selection import select
from harness.reports import markdown, terminal, wording
from harness.reports.outputs import add_outputs, output_paths, write_outputs

BASE, HEAD = 0, 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base", help="folder or git ref (default: the merge base with the PR's target)")
    parser.add_argument("--head", help="folder or git ref (default: the working tree)")
    parser.add_argument("--dry-run", action="store_true", help="say what would be checked and why, then stop")
    add_options(parser.add_argument)
    add_outputs(parser)
    add_workers(parser)


def execute(arguments: argparse.Namespace) -> int:
    options = Options.parsed(arguments)
    require_apart(options.input_files(), [options.json, *output_paths(arguments)])
    try:
        return _gate(arguments, options)
    except (Exception, KeyboardInterrupt) as error:  # The last run's green comment must not be posted for this one.
        if not arguments.dry_run:
            _publish(arguments, Report(results=[], problems=[str(error) or type(error).__name__]))
        raise


def _gate(arguments: argparse.Namespace, options: Options) -> int:
    if options.adapter:
        raise UsageError("the gate compares two TransformerLens trees; use `lenscheck run` or `fuzz` with --adapter")
    if arguments.lenscheck_out is None:  # The checkout stays untouched.
        options = dataclasses.replace(options, out=f"{tempfile.gettempdir()}/lenscheck-gate-{uuid.uuid4().hex[:8]}")
    recorder = Recorder(options)
    with tempfile.TemporaryDirectory(prefix="lenscheck-") as name, recorder.interruptible():
        scratch = Path(name)
        head = sources.resolve("--head", arguments.head, scratch) if arguments.head else sources.working_tree()
        if arguments.base:
            base = sources.resolve("--base", arguments.base, scratch)
        else:
            base = sources.merge_base(arguments.head, scratch)
        print(f"base: {base.label}\nhead: {head.label}", flush=True)
        recorder.gate = Gate(base=base.label, head=head.label)
        _run(arguments, options, recorder, base.folder, head.folder)
    if arguments.dry_run:
        return 2 if recorder.partial else 0
    report = recorder.report()
    print(terminal.summary(report))
    recorder.write(report)
    _publish(arguments, report)
    return report.exit_status()


def _publish(arguments: argparse.Namespace, report: Report) -> None:
    write_outputs(arguments, report)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a", encoding="utf-8") as file:
            file.write("" if summary == str(arguments.markdown) else markdown.render(report))


def _run(arguments: argparse.Namespace, options: Options, recorder: Recorder, base: Path, head: Path) -> None:
    changed, ledger = changed_files(base, head), ledger_for(options)
    if not (changed or options.arch):
        return
    # Each side sees all of its own keys, since --arch may name one that only the other has.
    each_side = dataclasses.replace(options, arch=(), shard=None, no_known=True)
    if options.property:  # Either side may report a crash under `builds`, so both must have it.
        each_side = dataclasses.replace(each_side, property=(*options.property, "builds"))
    workers = max(1, arguments.workers // 2)
    with Pool(workers, base) as base_pool, Pool(workers, head) as head_pool:
        pools = (base_pool, head_pool)
        for side, pool in enumerate(pools):
            pool.submit(side, tasks.survey, each_side)
        surveys = {event.tag: event.value for event in events(*pools) if not event.done}
        before, after = surveys[BASE].adapters, surveys[HEAD].adapters
        selection = select(changed, base, head, before, after)
        named: list[str] = []
        if options.arch:
            chosen, named = head_pool.call(tasks.match_architectures, options.arch, list(before | after))
            selection = {key: selection.get(key, "named with --arch") for key in chosen}
        keys = share(selection, *options.shard) if options.shard else dearest_first(selection)
        assert recorder.gate is not None
        recorder.gate.selection = {key: selection[key] for key in sorted(keys)}
        print(wording.header(surveys[HEAD].environment), *wording.selection(recorder.gate), sep="\n", flush=True)
        if not arguments.dry_run:
            recorder.begin(surveys[HEAD].model_copy(update={"named": named}))
            with Ticker(len(keys)) as ticker:
                for outcome in _compare_sides(pools, each_side, keys, dict.fromkeys(after.keys() - before, ledger)):
                    ticker.found(recorder.add(outcome))
                    ticker.finished(outcome)


def _compare_sides(
    pools: tuple[Pool, Pool], options: Options, keys: list[str], ledgers: dict[str, Ledger]
) -> Iterator[ArchitectureReport]:
    """Search both sides with the same plan, then run each side's shrunk cases on the other."""
    sides: dict[str, dict[int, Side]] = {key: {} for key in keys}
    replies = dict.fromkeys(keys, 0)
    for key in keys:
        for side, pool in enumerate(pools):
            pool.submit((key, side), tasks.check_architecture, options, key)
    for event in events(*pools):
        key, side = event.tag
        pair = sides[key]
        if isinstance(event.value, ArchitectureReport) and event.value.finished:
            pair[side] = Side(event.value)
            for asked, pool in enumerate(pools) if len(pair) == 2 else ():
                cases = [(finding.case, finding.property) for finding in pair[1 - asked].findings().values()]
                pool.submit((key, asked), tasks.run_cases, options, cases, urgent=True)
        elif isinstance(event.value, list):
            pair[side].replayed = dict(zip(pair[1 - side].findings(), event.value, strict=True))
            replies[key] += 1
            if replies[key] == 2:
                yield compare(pair.pop(BASE), pair.pop(HEAD), ledgers.get(key, Ledger()))
