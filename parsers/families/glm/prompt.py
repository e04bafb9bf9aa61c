"""GLM's prompts: the checkpoint's template."""

from parsers.conversation import EFFORTS, Message
from parsers.prompts.templated import TemplateRenderer


class GlmRenderer(TemplateRenderer):
    def _known_efforts(self) -> list[str]:
        """These templates take any word that they do not know for `max`, even `minimal`."""
        written = {each: self._try([Message("user")], effort=each) for each in EFFORTS}
        return [each for each in EFFORTS if each == "max" or written[each] != written["max"]]
