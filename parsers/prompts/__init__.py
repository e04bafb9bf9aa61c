"""From a conversation to the token ids of a prompt."""

from parsers.conversation import PromptError, PromptTooLong
from parsers.prompts.writer import Begun, Prompt, PromptWriter

__all__ = ["Begun", "Prompt", "PromptError", "PromptTooLong", "PromptWriter"]
