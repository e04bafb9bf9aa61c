"""The tool loop that every client has to run: two turns with calls, then an answer."""

from tests.gateway.apis.wire import prompt, says

QUESTION = "What is the weather like?"
CITIES = ["Tromsø 🦦", "Lima", "Cairo"]
ANSWER = "Mild everywhere."


def _calls(cities):
    return [("get_weather", {"city": city}) for city in cities]


def play_loop(engine, format="qwen3", **options):
    engine.play(
        says("First the north.", "One moment.", _calls(CITIES[:1]), format=format, **options),
        says("Now the others.", calls=_calls(CITIES[1:]), format=format, **options),
        says("That is all.", ANSWER, format=format, **options),
    )


def play_failure(engine):
    """A call that the model only thought about, and then no output."""
    thought = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Lima"}}\n</tool_call>'
    engine.play(says(f"I could write {thought} next."))


def check_history(engine, format="qwen3", *, reasoning=True):
    """The last prompt has every step once, in order."""
    assert len(engine.requests) == 3
    text = prompt(engine, format)
    steps = ["First the north.", "One moment.", f"Mild in {CITIES[0]}", "Now the others."]
    steps += [f"Mild in {city}" for city in CITIES[1:]]
    if not reasoning:
        steps = [step for step in steps if "the" not in step]
    assert [text.count(step) for step in steps] == [1] * len(steps), text
    assert sorted(steps, key=text.index) == steps
