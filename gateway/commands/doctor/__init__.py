"""`burstgate doctor`: try a set-up as `serve` would use it, and say what to change."""

import contextlib
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import uvloop

from engine_adapter.errors import StartupError
from engine_adapter.pool.connect import CHILDREN
from engine_adapter.pool.discovery import PREFIX
from gateway.commands.doctor.findings import Finding, Report, Status
from gateway.commands.doctor.replica import examine
from gateway.inspector.view import view_of
from gateway.inspector.words import describe_sizes
from gateway.models.checkpoint import Checkpoint, describe_omissions, load_checkpoint
from gateway.models.defaults import RequestDefaults
from gateway.models.entries import ModelEntry, model_entries
from gateway.models.opening import open_checkpoint, open_pool, replay_path, settle_engine
from gateway.settings import BackendSettings
from gateway.tapes.playback import open_tape
from gateway.tapes.tape import TapeError
from parsers.checkpoint import CheckpointError
from parsers.registry import FORMATS, marker_tokens


def doctor(settings: BackendSettings, passed_on: Sequence[str]) -> bool:
    """Run the checks, and say whether none failed."""
    report = Report()
    entries = model_entries(settings, passed_on)
    for entry in entries:
        if entry.place:
            report.section(entry.place)
        _check_model(entry, entries, report)
    return report.conclude()


def _check_model(entry: ModelEntry, entries: Sequence[ModelEntry], report: Report) -> None:
    settings = entry.settings
    logging.getLogger("burstgate").setLevel(logging.WARNING)  # the findings say the rest
    try:
        if (tapes := replay_path(settings)) is not None:
            _check_tapes(tapes, report)
        else:
            model, checkpoint = open_checkpoint(settings)
            report.section(model)
            report.add("format", _format(checkpoint, given=settings.format is not None))
            report.add("markers", _markers(checkpoint))
            report.add("template", _template(checkpoint))
            report.add("sampling", _sampling(checkpoint, settings))
            entry, choice = settle_engine(entry, checkpoint, entries)
            if choice:
                status = Status.NOTE if choice.advice else Status.OK
                report.add("engine", Finding(status, str(choice), choice.advice))
            uvloop.run(_check_engines(entry, checkpoint, report))
    except CheckpointError as error:
        report.add("format", Finding(Status.FAIL, str(error)))
    except StartupError as error:
        report.add("start", Finding(Status.FAIL, str(error)))


def _format(checkpoint: Checkpoint, given: bool) -> Finding:
    format = checkpoint.format.name
    if not given:
        how = "detected from" if format in FORMATS else "taken from"
        return Finding(Status.OK, f"{format}, {how} the checkpoint's files.")
    try:
        detected = load_checkpoint(str(checkpoint.folder)).format
    except CheckpointError:
        return Finding(Status.OK, f"{format}, from --format. The files do not name one.")
    if detected == checkpoint.format:
        return Finding(Status.OK, f"{format}, from --format, and the files agree.")
    return Finding(
        Status.NOTE,
        f"{format}, from --format, but the files say {detected.name}.",
        f"Drop --format, unless this model was tuned to write {format}.",
    )


def _markers(checkpoint: Checkpoint) -> Finding:
    vocabulary = checkpoint.vocabulary
    tokens = marker_tokens(checkpoint.format, vocabulary)
    tokens |= {vocabulary.decode([token]): token for token in checkpoint.stop_tokens}
    listed = ", ".join(
        f"{text} {token}{' (stop)' * (token in checkpoint.stop_tokens)}"
        for text, token in tokens.items()
    )
    if as_text := [text for text in checkpoint.format.markers if text not in tokens]:
        saw = f"{listed}. These have no token, and are matched as text: {', '.join(as_text)}."
        # A format that comes from the model's own template may have no such tokens by design.
        is_odd = checkpoint.format.name in FORMATS
        return Finding(
            Status.NOTE, saw, "Expect this of a model not tuned to reason or to call." * is_odd
        )
    return Finding(Status.OK, listed)


def _template(checkpoint: Checkpoint) -> Finding:
    if omits := describe_omissions(checkpoint):
        return Finding(Status.NOTE, f"The chat template {omits}.")
    return Finding(Status.OK, "Prompts show the tools, past calls and their results.")


def _sampling(checkpoint: Checkpoint, settings: BackendSettings) -> Finding:
    given = RequestDefaults(settings.request_defaults).sampling
    own = {name: value for name, value in checkpoint.stated_sampling.items() if name not in given}
    sources = [
        f"{', '.join(f'{name} {value}' for name, value in values.items())}, from {source}."
        for values, source in ((given, "--request-defaults"), (own, "the checkpoint"))
        if values
    ]
    if sources:
        return Finding(Status.OK, " ".join(sources))
    return Finding(
        Status.NOTE,
        "The checkpoint has no sampling defaults. A request that sets none runs at temperature 1 "
        "with no top_p, top_k or penalty, where some models loop in their reasoning.",
        "Give --request-defaults the values that the model's card recommends.",
    )


async def _check_engines(entry: ModelEntry, checkpoint: Checkpoint, report: Report) -> None:
    settings = entry.settings
    # The pool's warnings would repeat the findings, out of order.
    logging.getLogger("burstgate").setLevel(logging.ERROR)
    if any(spec in CHILDREN for spec in settings.engine):
        print("Starting the engine, which loads the model.", file=sys.stderr)
    pool = await open_pool(settings, checkpoint.name, checkpoint, entry.engine_arguments)
    async with contextlib.aclosing(pool):
        for address in pool.addresses(resolved=True):
            report.section(address[0])
            if f"={PREFIX}" in address[0]:
                advice = "Check the name. A headless service has none until a pod is ready."
                report.add("answers", Finding(Status.FAIL, "The name has no address.", advice))
            else:
                await examine(address, checkpoint, settings, report)


def _check_tapes(path: Path, report: Report) -> None:
    """Check a replay, which has only tapes and no engine."""
    report.section(f"replay={path}")
    paths = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
    if not paths:
        advice = "Record some with burstgate serve --record DIR."
        report.add("tape", Finding(Status.FAIL, "The folder holds no .jsonl tape.", advice))
    for each in paths:
        try:
            view = view_of(open_tape(each), each.name)
        except TapeError as error:
            report.add("tape", Finding(Status.FAIL, str(error), "Fix the file, or remove it."))
        else:
            saw = f"{view.facts['format']}, {describe_sizes(view.sizes)}, verdict {view.verdict}."
            report.add("tape", Finding(Status.OK, f"{view.name}: {saw}"))
    saw = "A replay runs no model: it enforces no grammar, and uses each tape's own tools."
    report.add("grammar", Finding(Status.NOTE, saw))
