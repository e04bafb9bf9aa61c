import pytest

from benchmarks import chaos
from benchmarks.chaos_cases import KINDS, case_numbered


def test_under_faults_every_turn_is_right_or_a_typed_error_and_nothing_leaks():
    report = chaos.run(400)
    assert report.sound, report
    assert report.failovers > 20 and report.count("left") and report.count("model's error")


@pytest.mark.parametrize("kind", KINDS)
def test_the_judge_knows_another_turns_reply_and_an_error_that_does_not_fit(kind):
    case = next(case for case in map(case_numbered, range(200)) if case.kind == kind)
    message = {"reasoning": case.reasoning, "content": "Answer -1."}
    reply = {"choices": [{"message": message, "finish_reason": "stop"}]}
    assert chaos.judged(case, [reply]) == "wrong"
    assert chaos.judged(case, [{"error": {"code": "empty_output", "retryable": True}}]) == "wrong"
