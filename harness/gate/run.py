"""The stages of a gate run: select architectures, widen the selection where there is doubt, examine each."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.options import Options
from harness.core.results import ACCEPT_FILE, ArchitectureReport, Gate, Survey
from harness.engine import tasks
from harness.engine.checkout import PACKAGE
from harness.engine.pool import Pool, events
from harness.engine.shards import dearest_first, share
from harness.findings.ledger import ledger_for
from harness.gate.accepting import added_lines
from harness.gate.changes import changed_files
from harness.gate.examination import Examiner
from harness.gate.jobs import BASE, HEAD, run_all
from harness.gate.selection import select
from harness.gate.sources import Source


class GateRun:
    def __init__(self, options: Options, gate: Gate, sources: tuple[Source, Source], pools: tuple[Pool, Pool]) -> None:
        """`gate` is filled in as the run goes."""
        self.gate, self._options, self._sources, self._pools = gate, options, sources, pools
        # Each side sees all of its own keys, since --arch may name one that only the other has.
        each_side = dataclasses.replace(options, arch=(), shard=None)
        if options.property:  # Either side may report a crash under `builds`, so both must have it.
            each_side = dataclasses.replace(each_side, property=(*options.property, "builds"))
        accept_lines = added_lines(*(source.read(ACCEPT_FILE) for source in sources))
        gate.accepted = {line.text: [] for line in accept_lines}
        titles = {entry.id: entry.title for entry in ledger_for(options).finding}
        self._examiner = Examiner(each_side, gate, accept_lines=accept_lines, titles=titles)
        self._doubtful: list[str] = []

    def select(self) -> Survey:
        """Returns the head's survey. The head is imported even if no change to it seems to matter."""
        options, gate = self._options, self.gate
        base, head = (source.folder for source in self._sources)
        changed = changed_files(base, head)
        surveys = self._surveys([BASE, HEAD] if changed or options.arch else [HEAD])
        before, after = surveys.get(BASE, surveys[HEAD]).adapters, surveys[HEAD].adapters
        selection = select(changed, base, head, before, after)
        reasons, named = selection.reasons, []
        doubtful = [key for key in after if key not in reasons] if selection.doubt else []
        if options.arch:
            chosen, named = self._pools[HEAD].call(tasks.match_architectures, options.arch, list(before | after))
            gate.left_out = sorted({*reasons, *doubtful} - set(chosen))
            reasons, doubtful = {key: reasons.get(key, "named with --arch") for key in chosen}, []
        gate.selection = {key: reasons[key] for key in sorted(self._our_share(list(reasons)))}
        gate.doubt, self._doubtful = selection.doubt if doubtful else None, self._our_share(doubtful)
        gate.only_properties = list(surveys[HEAD].properties) if options.property else []
        gate.remarks += selection.remarks
        self._examiner.new_keys = after.keys() - before
        gate.remarks += [
            f"{key} is new and has no base to compare with. Any finding that the ledger does not know fails the gate."
            for key in gate.selection
            if key in self._examiner.new_keys
        ]
        return surveys[HEAD].model_copy(update={"named": named})

    def widen(self) -> None:
        """An architecture that the change might reach is selected if one case of it behaves differently."""
        for key, has_changed in run_all(self._pools, [self._examiner.glance(key) for key in self._doubtful]):
            if has_changed:
                self.gate.selection[key] = f"its behaviour changed, and {self.gate.doubt}"

    def examine(self) -> Iterator[ArchitectureReport]:
        return run_all(self._pools, [self._examiner.examine(key) for key in dearest_first(self.gate.selection)])

    def _our_share(self, keys: list[str]) -> list[str]:
        return share(keys, *self._options.shard) if self._options.shard else keys

    def _surveys(self, sides: list[int]) -> dict[int, Survey]:
        for side in sides:
            self._pools[side].submit(side, tasks.survey, self._examiner.options)
        surveys: dict[int, Survey] = {event.tag: event.value for event in events(*self._pools) if not event.done}
        for side, survey in surveys.items():
            imported, source = Path(survey.environment.transformer_lens_folder), self._sources[side]
            if imported.resolve() != (source.folder / PACKAGE).resolve():  # Both sides would then be that copy.
                raise UsageError(f"Python imports TransformerLens from {imported} in place of {source.label}")
        return surveys
