import json
from collections import Counter
from pathlib import Path

import pytest

from gateway.verify.scoring import holds
from gateway.verify.tasks import TASKS
from gateway.verify.tools import World
from tests.gateway.verify.messages import calling, solving

GUIDE = Path(__file__).parents[3] / "docs/guides/verify.md"


def endpoint(result):
    return json.loads(result.stdout)["endpoints"][0]


@pytest.mark.parametrize("flag", ["--stream", "--no-stream"])
def test_every_task_is_finished_by_its_solution(serve, verify, flag):
    found = endpoint(verify(serve(solving).url, flag, "--json"))
    assert found["tasks"]["finished"] == found["tasks"]["total"] == len(TASKS) >= 60
    calls = sum(len(task.solution) for task in TASKS)
    assert Counter(found["counts"]) == Counter(answer=len(TASKS), call=calls)


def test_no_task_is_finished_by_repeating_its_question():
    def is_finished(task):
        return not task.shortfall("{}" if task.value else task.question, World())

    assert [task.name for task in TASKS if is_finished(task)] == []


def test_what_an_answer_needs_is_in_the_results_of_the_solution():
    computed = set()
    for task in TASKS:
        world = World()
        results = " ".join(world.run(*call) for call in task.solution)
        if task.solution and not all(holds(results, word) for word in task.says):
            computed.add(task.name)
    assert computed == {"single/product", "parallel/sum"}


def test_the_guide_counts_the_tasks():
    assert len({task.name for task in TASKS}) == len(TASKS)
    for group, count in Counter(task.name.partition("/")[0] for task in TASKS).items():
        assert f"| `{group}` | {count} |" in GUIDE.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("answer", "word", "expected"),
    [
        ("It is 34°C.", "34", True),
        ("34.0 degrees", "34", True),
        ("Port 6,143", "6143", True),
        ("**lm\u20119083**", "LM-9083", True),
        ("Prices: 43,67", "67", True),
        ("134", "34", False),
        ("1,120 or 120,000", "120", False),
        ("1,3", "13", False),
        ("34.5", "34", False),
        ("0.34", "34", False),
        ("A drug.", "rug", False),
    ],
)
def test_a_value_is_found_however_it_is_typeset(answer, word, expected):
    assert holds(answer, word) == expected


KITCHEN = ("set_thermostat", {"room": "the Kitchen", "degrees": 21})
STUDY = ("set_thermostat", {"room": "study", "degrees": 21})
IN_WORDS = ("set_thermostat", {"room": "kitchen", "degrees": "twenty-one"})
DONE = {"content": "The kitchen is at 21."}


@pytest.mark.parametrize(
    ("turns", "outcome"),
    [
        ([calling(("list_rooms", {}), KITCHEN), DONE], "finished"),
        ([calling(IN_WORDS), calling(KITCHEN), DONE], "finished"),
        ([DONE], "the change was not made"),
        ([calling(IN_WORDS), DONE], "the change was not made"),
        ([calling(KITCHEN, STUDY), DONE], "the calls made a wrong change"),
        ([calling(KITCHEN), {"reasoning": "Done."}], "empty: there is only reasoning"),
        ([calling(KITCHEN)] * 4, "still calling after 4 turns"),
        ([{"refusal": "No."}], "the model refused"),
    ],
)
def test_a_task_is_scored_by_its_result_and_not_its_route(serve, verify, turns, outcome):
    replies = iter(turns)
    result = verify(serve(lambda _: next(replies)).url, "--only", "single/set", "--json")
    assert [each["outcome"] for each in endpoint(result)["results"]] == [outcome]


def test_a_turn_goes_back_with_its_reasoning_and_its_results(serve, verify):
    server = serve(solving)
    verify(server.url, "--only", "single/weather")
    function = {"name": "get_weather", "arguments": '{"city": "Cairo"}'}
    calls = [{"id": "c0", "type": "function", "function": function}]
    assert server.bodies[1]["messages"][1:] == [
        {"role": "assistant", "content": None, "reasoning": "Next step.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c0", "content": '{"city": "Cairo", "celsius": 34}'},
    ]
