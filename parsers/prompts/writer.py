"""Writes prompts: tidy the history, render it in the format, and tokenise within a limit."""

import sys
from dataclasses import dataclass, replace

from parsers.conversation import EFFORTS, Conversation, PromptError, PromptTooLong
from parsers.position import Position
from parsers.prompts import history
from parsers.prompts.ids import Ids
from parsers.prompts.prefill import Prefill, ThinkMarkup
from parsers.prompts.renderer import Omission, Renderer
from parsers.prompts.seal import Seal
from parsers.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Begun:
    """The start of the reasoning or of the answer, with which a prompt ends."""

    text: str = ""
    tokens: int = 0  # for an answer: how many of the prompt's last tokens hold it and its header


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: Ids
    position: Position  # where the model takes over: START, REASONING, ANSWER or CONTENT
    begun: Begun = Begun()

    @property
    def tokens(self) -> list[int]:
        return self.ids.tolist()


class PromptWriter:
    """Writes the prompts of one checkpoint. Threads may share one."""

    def __init__(self, renderer: Renderer, vocabulary: Vocabulary, markup: ThinkMarkup) -> None:
        from parsers.prompts.tokeniser import Tokeniser  # reading alone needs no cachetools

        self._renderer, self._vocabulary, self._markup = renderer, vocabulary, markup
        self._tokeniser = Tokeniser(vocabulary)
        self._header = Seal(vocabulary).undo(markup.answer_opener)

    @property
    def omissions(self) -> tuple[Omission, ...]:
        """What the chat template leaves out of a tool loop, and so is written for it."""
        return self._renderer.omissions

    def write(
        self, conversation: Conversation, limit: int | None = None, after: str = ""
    ) -> Prompt:
        """The prompt for the next assistant turn, or for the rest of the last one.

        Raises `PromptTooLong` if it has more than `limit` tokens, after work that is bounded by
        the limit, and `PromptError` if the conversation cannot be written at all. With `after`,
        only the part that follows that text is tokenised and returned.
        """
        limit = sys.maxsize if limit is None else limit
        if len(conversation.messages) > limit:
            raise PromptTooLong(limit)
        prefill = None
        if conversation.continues:
            prefill = Prefill.of(conversation.messages[-1])
            conversation = replace(conversation, messages=conversation.messages[:-1])
        conversation = _tidy(conversation)
        characters = sum([len(message.content) for message in conversation.messages])
        if characters > limit * self._vocabulary.longest:
            raise PromptTooLong(limit)
        try:
            rendered = self._renderer.render(conversation)
        except RecursionError:
            raise PromptError("A schema or a call is nested too deeply.", "tools") from None
        if rendered.skips_reasoning and not conversation.only_by_switch:
            # An empty think block, as a template with a switch would write.
            rendered = Prefill("", "").after(rendered, self._markup)
        if prefill:
            rendered = prefill.after(rendered, self._markup)
        text = rendered.text.partition(after)[2] if after else rendered.text
        tokens = self._tokeniser.tokenise(text, limit)
        if prefill and prefill.answer is None:
            return Prompt(tokens, rendered.position, Begun(prefill.reasoning.lstrip("\n")))
        if not prefill or not prefill.answer:
            return Prompt(tokens, rendered.position)
        return Prompt(tokens, rendered.position, self._begun(prefill.answer, tokens))

    def _begun(self, answer: str, tokens: Ids) -> Begun:
        left, count = len((self._header + answer).encode(errors="surrogatepass")), 0
        while left > 0 and count < len(tokens):
            count += 1
            left -= len(self._vocabulary.piece(tokens[-count]))
        return Begun(answer, count)


def settle_thinking(conversation: Conversation) -> Conversation:
    """Decide `thinking` and `effort`, and take their other names out of the template options.

    A switch among the options overrides `thinking`, and an effort there stands in for a missing
    `effort`. The effort "none" turns thinking off, whatever any switch says. Raises `PromptError`.
    """
    options = dict(conversation.template_options)
    thinking, effort = conversation.thinking, conversation.effort
    for name in ("thinking", "enable_thinking"):
        if isinstance(switch := options.pop(name, None), bool):
            thinking = switch
        elif switch is not None:
            param = f"chat_template_kwargs.{name}"
            raise PromptError(f"{param}: must be true or false.", param)
    if options.get("reasoning_effort") in ("none", *EFFORTS):  # any other is the template's own
        stand_in = options.pop("reasoning_effort")
        effort = effort or stand_in
    if effort == "none":
        thinking, effort = False, None
    if effort not in (None, *EFFORTS):
        raise PromptError(f"The effort has to be none, {', '.join(EFFORTS)}.", "reasoning_effort")
    return replace(conversation, thinking=thinking, effort=effort, template_options=options)


def _tidy(conversation: Conversation) -> Conversation:
    return replace(
        settle_thinking(conversation),
        messages=history.tidy(conversation.messages),
        tools=[history.tidy_tool(tool) for tool in conversation.tools],
    )
