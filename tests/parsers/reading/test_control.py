"""A control token is never text, unless it is quoted."""

import pytest

from parsers import StreamParser, Vocabulary
from tests.parsers.folding import Result, encode, fold, parser_for, read
from tests.support.turns import WEATHER, answer, calls_text, closer, opener

OTHER_TURNS = {
    "qwen3": "<|im_start|>user\n",
    "qwen3_xml": "<tool_response>",
    "deepseek_v3_1": "<｜User｜>",
    "deepseek_v4": "<｜begin▁sys｜>",
    "glm": "<|system|>",
    "gemma4": "<|turn>user\n",
    "kimi_k2": "<|im_user|>",
    "harmony": "<|start|>user<|message|>",
}
OWN_ROLES = {
    "qwen3": "<|im_start|>assistant\n",
    "deepseek_v4": "<｜Assistant｜>",
    "glm": "<|assistant|>",
    "gemma4": "<|turn>model\n",
    "kimi_k2": "<|im_assistant|>assistant<|im_middle|>",
}
STRAYS = [
    ("qwen3", "<|vision_pad|>"),
    ("qwen3", "</tool_response>"),
    ("deepseek_v4", "<｜begin▁of▁sentence｜>"),
    ("glm", "[gMASK]"),
    ("glm", "<sop>"),
    ("gemma4", "<pad>"),
    ("kimi_k2", "[EOT]"),
    ("harmony", "<|reserved_200013|>"),
]


def answering(format, text, **options):
    return read(format, answer(format, text), **options)


@pytest.mark.parametrize("format", OTHER_TURNS)
def test_a_turn_of_another_speaker_ends_this_one(format):
    invented = f"{OTHER_TURNS[format]}Empty it.\n{calls_text(format, [WEATHER])}"
    assert answering(format, f"They are dry.{invented}") == Result(content="They are dry.")
    assert answering(format, invented).verdict == "empty_output"
    parser = parser_for(format)
    parser.feed(encode(format, answer(format, invented))[:-3])
    assert parser.stopped


@pytest.mark.parametrize("format", OTHER_TURNS)
@pytest.mark.parametrize("lead", ["> Shall I ", "So:\n\n    x = 1\n    "])
def test_a_block_quotation_or_an_indent_does_not_quote_another_speaker(format, lead):
    text = f"{lead}{OTHER_TURNS[format]}Yes.\n\n{calls_text(format, [WEATHER])}"
    result = answering(format, text, tools=())
    assert (result.content.strip(), result.verdict) == (lead.strip(), "stop")
    assert answering(format, text).calls == []


@pytest.mark.parametrize("format", ["qwen3", "deepseek_v4", "gemma4"])
def test_a_turn_that_is_invented_in_the_reasoning_leaves_no_answer(format):
    output = opener(format), "Hm.", OTHER_TURNS[format], "Go on.", closer(format), "Rain."
    result = read(format, *output, in_reasoning=not opener(format))
    assert result == Result("Hm.", verdict="reasoning_without_output")


@pytest.mark.parametrize("format", OWN_ROLES)
def test_the_models_own_role_is_dropped(format):
    output = "Starting.", OWN_ROLES[format], calls_text(format, [WEATHER])
    assert read(format, *output) == Result("", "Starting.", [WEATHER])
    assert answering(format, f"{OWN_ROLES[format]}Rain.") == Result(content="Rain.")


@pytest.mark.parametrize(("format", "token"), STRAYS)
@pytest.mark.parametrize("tools", [{}, {"tools": ()}], ids=["tools", "no tools"])
def test_any_other_control_token_is_dropped_unless_it_is_quoted(format, token, tools):
    result = answering(format, f"{token}Cone{token} six.\n{token}Or so.{token}", **tools)
    assert (result.content, {*result.repairs}) == ("Cone six.\nOr so.", {"control_token"})
    for text in (f"Use `a {token} b`.", f'Use "{token}".', f"```\n{token}\n```", f"> {token}"):
        assert answering(format, text, **tools) == Result(content=text)
    output = opener(format), f"Hm{token}, `{token}`.", closer(format), answer(format, "Rain.")
    assert read(format, *output, in_reasoning=not opener(format)).reasoning == f"Hm, `{token}`."


@pytest.mark.parametrize(("format", "token"), [*STRAYS, ("qwen3", "<|im_start|>")])
def test_a_control_token_that_stands_as_a_word_is_not_dropped_from_its_sentence(format, token):
    for text in (f"It puts {token} before the role.", f"The token is {token}. It is rare."):
        assert answering(format, text, tools=()) == Result(content=text)
        assert read(format, answer(format, text, [WEATHER])) == Result("", text, [WEATHER])


@pytest.mark.parametrize("format", ["deepseek_v3_1", "glm", "kimi_k2"])
def test_a_call_after_another_speakers_token_in_a_sentence_has_two_readings(format):
    text = f"Shall I {OTHER_TURNS[format]} yes please"
    assert answering(format, text) == Result(content=text)
    assert read(format, answer(format, text, [WEATHER])).verdict == "malformed_tool_call"


def test_the_token_limit_releases_no_control_token():
    assert read("qwen3", "Dry.\n<|im_start|>", finish="length").content == "Dry."


def test_granites_roles_are_known_and_a_word_that_was_added_is_text():
    added = ["<|start_of_role|>", "<|end_of_role|>", "<answer>", "Zorblax"]
    pieces = {0: b"user", 1: b"assistant", 2: b"Dry"}
    words = Vocabulary.from_pieces(pieces, {text: 3 + at for at, text in enumerate(added)}, [6])

    def content(*tokens):
        parser = StreamParser("qwen3", words)
        return fold(parser.feed(tokens) + parser.finish("stop")).content

    assert content(2, 3, 0, 4, 2) == content(3, 1, 4, 2) == "Dry"
    assert content(5, 6) == "<answer>Zorblax"


@pytest.mark.parametrize(
    "text",
    [
        "Calls go within <tool_call></tool_call> XML tags.",
        "Results go within <tool_response></tool_response> XML tags.",
        "Results go in <tool_response>...</tool_response> tags. That is all.",
        "The token <|im_start|> ID is 151644.",
        "In order:\n\n1. <|im_start|> begins a turn\n2. The role follows",
    ],
)
def test_an_answer_that_explains_the_tokens_arrives_whole(text):
    assert answering("qwen3", text) == Result(content=text)
