"""The work that `benchmarks.engine` times. Each round has new prompts of the same kind."""

import random
from dataclasses import dataclass
from typing import Any

from gateway.models.checkpoint import Checkpoint
from parsers.conversation import Conversation, Message, Requirements
from parsers.registry import turn_grammar
from tests.support.packages import CACHE

HEAD = CACHE / "smollm2-eagle3"  # where `benchmarks.train_head` leaves its head
SUBJECTS = [
    *("beekeeper", "comet", "harbour", "chess match", "night train", "bakery"),
    *("volcano", "library", "fox", "wedding", "submarine", "clock tower"),
]
NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emeka", "Freya", "Goran", "Hana"]
_CITIES = ["Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Perth", "Denver", "Hanoi"]
_NOTICE = (
    "{name} reports that the pump in the {city} depot lost pressure twice on day {day}. The spare "
    "valve is on order, so until it arrives please open the bypass by hand, write each reading "
    "in the blue log, and call the duty engineer if the needle drops below four bar."
)


def _tool(name: str, description: str, **properties: object) -> dict[str, Any]:
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    function = {"name": name, "description": description, "parameters": schema, "strict": True}
    return {"type": "function", "function": function}


_TEXT = {"type": "string"}
TOOLS = [
    _tool(
        "get_forecast",
        "The weather forecast for a city.",
        city=_TEXT,
        unit={"enum": ["celsius", "fahrenheit"]},
    ),
    _tool(
        "book_flight",
        "Book a flight.",
        passenger_name=_TEXT,
        departure_city=_TEXT,
        arrival_city=_TEXT,
        cabin={"enum": ["economy", "business"]},
    ),
    _tool("send_message", "Send a message to a person.", recipient=_TEXT, text=_TEXT),
]
_ERRANDS = [
    "What is the forecast for {city}, in celsius?",
    "Book an economy flight for {name} from {city} to {other}.",
    'Send {name} the message "The meeting in {city} has moved to Friday".',
]


@dataclass(frozen=True, slots=True)
class Job:
    prompt: list[int]
    tokens: int  # exactly so many; under a grammar, at most
    grammar: str | None = None


class Workloads:
    """Each workload is a list of batches, and the jobs of a batch are sent at once."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def round(self, number: int) -> dict[str, list[list[Job]]]:
        dice = random.Random(number)
        mixed = [self._summary(dice) for _ in range(4)] + [self._story(dice, 24) for _ in range(12)]
        dice.shuffle(mixed)
        return {
            "Copy-heavy": [[self._copy(dice)]],
            "Strict tool calls": [[self._call(dice, errand)] for errand in _ERRANDS],
            "Prose, alone": [[self._story(dice, 48)] for _ in range(4)],
            "Prose, 8 at once": [[self._story(dice, 32) for _ in range(8)] for _ in range(2)],
            "Mixed, 16 at once": [mixed],
        }

    def _plain(self, dice: random.Random, text: str, tokens: int) -> Job:
        # The number in front keeps a prefix cache from earning anything.
        return Job(self._checkpoint.vocabulary.encode(f"{dice.randrange(10**4)}. {text}"), tokens)

    def _copy(self, dice: random.Random) -> Job:
        notice = _fill(dice, _NOTICE)
        start = " ".join(notice.split()[:3])
        return self._plain(dice, f"Original: {notice}\n\nExact copy: {start}", 48)

    def _story(self, dice: random.Random, tokens: int) -> Job:
        text = f"A tale of {dice.choice(NAMES)} and the {dice.choice(SUBJECTS)}.\n\nOne morning"
        return self._plain(dice, text, tokens)

    def _summary(self, dice: random.Random) -> Job:
        reports = "\n".join(_fill(dice, _NOTICE) for _ in range(5))
        return self._plain(dice, f"{reports}\n\nIn my opinion, the real cause", 24)

    def _call(self, dice: random.Random, errand: str) -> Job:
        checkpoint = self._checkpoint
        question = Message("user", _fill(dice, errand))
        prompt = checkpoint.prompts.write(Conversation([question], TOOLS, thinking=False))
        demand = Requirements(TOOLS, "required", parallel=False)
        grammar = turn_grammar(checkpoint.format, checkpoint.vocabulary, demand, prompt.position)
        return Job(prompt.tokens, 96, grammar)


def _fill(dice: random.Random, text: str) -> str:
    city, other = dice.sample(_CITIES, 2)
    return text.format(name=dice.choice(NAMES), city=city, other=other, day=dice.randint(1, 30))
