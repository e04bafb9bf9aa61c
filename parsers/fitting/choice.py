"""Chooses a checkpoint's format: the first candidate that is proven."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from parsers.description import FormatDescription
from parsers.fitting.declared import declared, declared_reasoning
from parsers.fitting.derive import derive, from_tokens
from parsers.fitting.headers import speakers
from parsers.fitting.proof import prove
from parsers.fitting.samples import Samples
from parsers.prompts.renderer import Templates
from parsers.registry import FORMATS, detect_format, format_of, is_built_in
from parsers.vocabulary import Vocabulary


class NoFormat(ValueError):
    """Nothing fits. The `draft` is the last description that was tried, if any was."""

    def __init__(self, message: str, draft: FormatDescription | None) -> None:
        super().__init__(message)
        self.draft = draft


@dataclass(frozen=True)
class Fitting:
    """What a checkpoint's files say of its format."""

    vocabulary: Vocabulary
    templates: Templates
    stops: Sequence[str]  # the tokens that its configuration says end a turn
    model_type: str = ""
    response_template: Any = None

    def check(self, format: FormatDescription) -> FormatDescription:
        """Prove a format that the operator gave. Raises `ValueError`."""
        format = format if is_built_in(format) else format.with_markers(self.vocabulary.markers)
        samples = self._samples
        lacking = [stop for stop in format.stops if stop not in self.vocabulary.markers]
        if lacking and not is_built_in(format):
            raise ValueError(
                f"stops: its vocabulary has no token {lacking[0]!r}. Correct that or take it out."
            )
        try:
            self._prove(format, samples)
        except ValueError as why:
            raise NoFormat(
                f"the format {format.name} does not fit it: {why}. Correct or drop --format, or "
                "give a --chat-template that writes this format.",
                None,
            ) from None
        return self._with_speakers(format) if is_built_in(format) else format

    def choose(self, built_in: bool = True) -> FormatDescription:
        """Raises `ValueError`. Unless `built_in`, the format is taken from the files alone."""
        samples, failures, format = self._samples, [], None
        for source, make in self._candidates(built_in):
            try:
                self._prove(format := make(), samples)
            except ValueError as why:
                failures.append(f" With {source}, {why}.")
            else:
                return self._with_speakers(format)
        if not failures:
            lack = "chat template shows no call" if samples else "model_type is unknown"
            failures = [
                f" It has no chat template, and its {lack}." if not samples else f" Its {lack}."
            ]
        raise NoFormat(
            f"no format fits it.{''.join(failures)} If it speaks one of {', '.join(FORMATS)}, name "
            "that with --format. Otherwise describe it in a file for --format, or give another "
            "--chat-template.",
            format,
        )

    def _with_speakers(self, format: FormatDescription) -> FormatDescription:
        """Add the template's `speakers`. A format of messages needs none: its markup names them."""
        if format.speakers or format.has_messages or not self._in_use:
            return format
        found = speakers(self._in_use, self.vocabulary, [*format.stops, *self.stops])
        known = format_of(format).results
        return replace(format, speakers=tuple(each for each in found if each.strip() not in known))

    def _candidates(self, built_in: bool) -> Iterator[tuple[str, Callable[[], FormatDescription]]]:
        tokens, samples, declaration = (
            self.vocabulary.markers,
            self._samples,
            self.response_template,
        )
        # The model writes what it was tuned on, whichever template lays out its prompts.
        sources = dict.fromkeys([self.templates.own, self.templates.source])
        names = (detect_format(source, tokens, self.model_type) for source in sources if built_in)
        for name in dict.fromkeys(filter(None, names)):
            yield f"the format {name}", lambda: FORMATS[name].description  # noqa: B023
        # A chat template gives the very whitespace that a model learnt, and a pattern does not.
        if samples and samples.shows_calls:
            reasoning = declared_reasoning(declaration)
            yield (
                "a format derived from its chat template",
                lambda: derive(samples, tokens, self.stops, reasoning),
            )
        if declaration is not None:
            yield "its response_template", lambda: declared(declaration, tokens, self.stops)
        if samples and not samples.shows_calls and (known := from_tokens(tokens, self.stops)):
            yield "LFM's calls, whose tokens it has", lambda: known

    def _prove(self, format: FormatDescription, samples: Samples | None) -> None:
        format_of(format)
        if samples:
            prove(format, self.vocabulary, self.stops, samples)
        if not is_built_in(format):
            prove(format, self.vocabulary, self.stops, None)

    @cached_property
    def _in_use(self) -> Samples | None:
        source, variables = self.templates.source, self.templates.variables
        return None if source is None else Samples(self.vocabulary, source, variables)

    @cached_property
    def _samples(self) -> Samples | None:
        """Of the template in use, unless only the checkpoint's own shows calls."""
        samples, templates = self._in_use, self.templates
        if samples is None or samples.shows_calls or templates.own in (None, templates.source):
            return samples
        try:
            own = Samples(self.vocabulary, templates.own or "", templates.variables)
        except ValueError:
            return samples  # a template that fails is a reason to give another
        return own if own.shows_calls else samples
