"""What today's agents put in a history, and the tools that they run themselves."""

import json

import pytest

from gateway import limits
from tests.gateway.apis.wire import (
    ANTHROPIC_TOOLS,
    FUNCTIONS,
    message,
    post,
    prompt,
    refused,
    response,
    response_stream,
    says,
    without_ids,
)
from tests.support.scripted import CONTEXT_LENGTH
from tests.support.service import QUESTION
from tests.support.turns import WEATHER, call_text

FINE = says("Hm.", "Fine.", burst=99)
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools."}
SKY = {"type": "namespace", "name": "sky", "description": "", "tools": FUNCTIONS[:1]}
EXITED = {"stdout": "mugs", "stderr": "dust", "outcome": {"type": "exit", "exit_code": 2}}
CREATE = {"type": "create_file", "path": "a.txt", "diff": "+Rain\n"}


def user(content):
    return {"role": "user", "content": content}


def offered(scripted):
    listing = prompt(scripted).rpartition("<tools>")[2].partition("</tools>")[0]
    return [json.loads(line)["function"]["name"] for line in listing.split("\n") if "{" in line]


@pytest.mark.parametrize(
    ("tool", "arguments", "fields", "result", "shown"),
    [
        (
            SEARCH,
            {"query": "rain"},
            {"execution": "client", "arguments": {"query": "rain"}},
            {"type": "tool_search_output", "execution": "client", "tools": [SKY]},
            "You can now call: sky__get_weather",
        ),
        (
            {"type": "shell", "environment": {"type": "local"}},
            {"commands": ["ls"]},
            {"action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "output": [EXITED]},
            "mugs\nstderr: dust\nExit code: 2",
        ),
        (
            {"type": "local_shell"},
            {"command": ["ls"]},
            {"action": {"type": "exec", "command": ["ls"], "env": {}}},
            {"type": "local_shell_call_output", "output": "mugs"},
            "mugs",
        ),
        (
            {"type": "apply_patch"},
            CREATE,
            {"operation": CREATE},
            {"type": "apply_patch_call_output", "status": "failed", "output": "It exists."},
            "Error: It exists.",
        ),
    ],
    ids=["tool_search", "shell", "local_shell", "apply_patch"],
)
def test_a_built_in_tool_that_the_client_runs_makes_the_round_trip(
    relaxed, scripted, tool, arguments, fields, result, shown
):
    name = tool["type"]
    choice = {"type": name} if name in ("shell", "apply_patch") else "auto"
    body = {"tools": [tool], "tool_choice": choice}
    scripted.play(says("Go.", calls=[(name, arguments)]))
    output = response(relaxed, **body)["output"]
    assert without_ids(response_stream(relaxed, **body).final["output"]) == without_ids(output)
    assert without_ids(output[1]) == {"type": f"{name}_call", "status": "completed", **fields}
    scripted.play(FINE)
    history = [*QUESTION, *output, result | {"call_id": output[1]["call_id"]}]
    response(relaxed, input=history, tools=[tool])
    assert call_text("qwen3", name, arguments) in prompt(scripted)
    assert f"<tool_response>\n{shown}\n</tool_response>" in prompt(scripted)
    assert offered(scripted) == [name, *(["sky__get_weather"] if tool is SEARCH else [])]


def test_a_shell_call_of_the_wrong_shape_is_an_error(qwen, scripted):
    scripted.play(says("Go.", calls=[("shell", {"commands": "ls"})]))
    assert response_stream(qwen, tools=[{"type": "shell"}]).error["code"] == "invalid_output"


def test_a_shell_in_a_container_is_a_hosted_tool(qwen):
    hosted = {"type": "shell", "environment": {"type": "container_auto"}}
    assert "only hosted tools" in refused(qwen, "responses", tools=[hosted])["message"]


@pytest.mark.parametrize(
    ("item", "shown"),
    [
        (
            {
                "type": "agent_message",
                "author": "/lead",
                "content": [{"type": "encrypted_content", "encrypted_content": "Count mugs."}],
            },
            "user\nA message from the agent /lead:\nCount mugs.",
        ),
        ({"type": "current_time_reminder", "current_time": "noon"}, "The time is now noon."),
        ({"type": "compaction", "encrypted_content": "gAAAA"}, "summarised by another server"),
        ({"type": "hologram"}, "you cannot be shown it"),
        ({"type": "hologram_call", "call_id": "c"}, "you cannot be shown it"),
        ({"type": "computer_call_output", "call_id": "c"}, "you cannot be shown it"),
    ],
    ids=["agent_message", "time", "compaction", "unknown", "unknown_call", "computer"],
)
def test_an_item_reaches_the_model_as_text_or_as_a_note(qwen, scripted, item, shown):
    scripted.play(FINE)
    response(qwen, input=[*QUESTION, item])
    assert shown in prompt(scripted)


def test_a_compaction_trigger_is_refused_only_while_it_asks_for_one(qwen, scripted):
    scripted.play(FINE)
    trigger = {"type": "compaction_trigger"}
    assert "compaction_trigger" in refused(qwen, "responses", input=[*QUESTION, trigger])["message"]
    assert response(qwen, input=[*QUESTION, trigger, *QUESTION])["status"] == "completed"


def reference(name, type="function"):
    return {"type": type, "name": name}


@pytest.mark.parametrize(
    ("updates", "names"),
    [
        ([{"remove": [reference("write_file")]}], ["sky__get_weather"]),
        ([{"remove": [reference("sky", "namespace")]}], ["write_file"]),
        ([{"replace": [{"definition": FUNCTIONS[0]}]}], ["get_weather"]),
        (
            [{"replace": []}, {"add": [{"reference": reference("sky", "namespace")}]}],
            ["sky__get_weather"],
        ),
    ],
)
def test_configuration_updates_change_the_tools(qwen, scripted, updates, names):
    scripted.play(FINE)
    items = [{"type": "configuration_update", "tools": update} for update in updates]
    response(qwen, input=[*QUESTION, *items], tools=[FUNCTIONS[1], SKY])
    assert offered(scripted) == names


def test_a_configuration_update_sets_the_effort_and_the_format(harmony, scripted):
    scripted.play(says("Hm.", "Not JSON.", format="harmony"))
    text = {"format": {"type": "json_schema", "description": "A sky.", "schema": {}}}
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}, "text": text}
    stream = response_stream(harmony, input=[update, *QUESTION], reasoning={"effort": "low"})
    assert stream.error["code"] == "invalid_output"
    assert all(each in prompt(scripted, "harmony") for each in ("Reasoning: high", "A sky."))


def test_input_tokens_counts_the_prompt_of_a_response(qwen, scripted):
    scripted.play(FINE)
    body = {"input": QUESTION, "instructions": "Be brief.", "tools": FUNCTIONS}
    counted = qwen.client.responses.input_tokens.count(model="m", **body)
    assert counted.input_tokens == response(qwen, **body)["usage"]["input_tokens"]


def test_truncation_drops_the_oldest_messages_and_leaves_room_for_a_reply(qwen, scripted):
    scripted.play(FINE)
    filler = " word" * (CONTEXT_LENGTH // 4)
    steps = [
        item
        for n in range(5)
        for item in (
            {"type": "function_call", "call_id": f"c{n}", "name": f"step{n}", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{n}", "output": f"result{n}{filler}"},
        )
    ]
    body = {"input": [user("Long ago."), *QUESTION, *steps], "instructions": "Be brief."}
    assert refused(qwen, "responses", **body)["code"] == "context_length_exceeded"
    assert response(qwen, truncation="auto", **body)["truncation"] == "auto"
    kept = ["Be brief.", QUESTION[0]["content"], "step2", "result2", "result4"]
    assert all(each in prompt(scripted) for each in kept)
    assert not any(each in prompt(scripted) for each in ("Long ago.", "step1", "result1"))
    response(qwen, truncation="auto", input=[user("Long ago."), *QUESTION])
    assert "Long ago." in prompt(scripted)
    huge = refused(qwen, "responses", truncation="auto", input=filler * 5)
    assert huge["code"] == "context_length_exceeded"


def system(*blocks, **fields):
    return {"role": "system", "content": list(blocks), **fields}


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


DEFINED = {"type": "tool_definition", "definition": {"name": "fire", "input_schema": {}}}


@pytest.mark.parametrize(
    ("blocks", "names"),
    [
        ([change("removal", "get_weather")], ["write_file"]),
        ([change("removal", "get_weather"), change("addition", "get_weather")], None),
        ([{"type": "tool_addition", "tool": DEFINED}], ["get_weather", "write_file", "fire"]),
        ([{"type": "compaction", "tool_changes": [change("removal", "write_file")]}], [WEATHER[0]]),
    ],
)
def test_blocks_add_and_remove_tools(qwen, scripted, blocks, names):
    scripted.play(FINE)
    message(qwen, messages=[*QUESTION, system(*blocks)], tools=ANTHROPIC_TOOLS[:2])
    assert offered(scripted) == (names or ["get_weather", "write_file"])


def test_anthropics_tools_that_the_client_runs_get_a_schema(qwen, scripted):
    scripted.play(says("Go.", calls=[("bash", {"command": "ls"})]))
    editor = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}
    whole = message(qwen, tools=[{"type": "bash_20250124", "name": "bash"}, editor])
    assert offered(scripted) == ["bash", editor["name"]] and '"old_str"' in prompt(scripted)
    assert whole["content"][1]["input"] == {"command": "ls"}


def test_a_compaction_block_stands_for_everything_before_it(qwen, scripted):
    scripted.play(FINE)
    blocks = [{"type": "compaction", "content": "Forty mugs."}, {"type": "text", "text": "Noted."}]
    history = [user("Long ago."), {"role": "assistant", "content": blocks}, *QUESTION]
    message(qwen, system="Be brief.", messages=history)
    order = ["Be brief.", "Forty mugs.", "Noted.", QUESTION[0]["content"]]
    assert sorted(order, key=prompt(scripted).index) == order
    assert "Long ago." not in prompt(scripted)


def test_a_system_message_is_cleared_at_the_next_user_message_if_it_says_so(qwen, scripted):
    scripted.play(FINE)
    history = [*QUESTION, {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    message(qwen, messages=history)
    assert "Hurry." in prompt(scripted)
    message(qwen, messages=[*history, {"role": "assistant", "content": "Mild."}, user("And?")])
    assert "Hurry." not in prompt(scripted)


def test_a_system_message_can_set_only_the_effort(harmony, scripted):
    scripted.play(says("Hm.", "Fine.", format="harmony"))
    history = [*QUESTION, {"role": "system", "output_config": {"effort": "low"}}]
    message(harmony, messages=history, output_config={"effort": "high"})
    assert "Reasoning: low" in prompt(scripted, "harmony")


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", 3), ({"type": "thinking_turns", "value": 2}, 2), (None, 1)]
)
def test_context_management_clears_old_thinking(gateway, scripted, keep, kept):
    scripted.play(says("Hm.", "Fine.", format="deepseek_v4"))
    thought = [{"type": "thinking", "thinking": "Pondering."}, {"type": "text", "text": "So."}]
    history = [*[*QUESTION, {"role": "assistant", "content": thought}] * 3, *QUESTION]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    message(
        gateway("deepseek_v4"), messages=history, tools=ANTHROPIC_TOOLS, context_management=edits
    )
    assert prompt(scripted, "deepseek_v4").count("Pondering.") == kept


@pytest.mark.parametrize(("context", "kept"), [("all_turns", 1), ("current_turn", 0)])
def test_reasoning_can_be_kept_to_the_current_turn(gateway, scripted, context, kept):
    scripted.play(says("Hm.", "Fine.", format="deepseek_v4"))
    thought = {"type": "reasoning", "content": [{"text": "Pondering."}]}
    history = [*QUESTION, thought, {"role": "assistant", "content": "So."}, *QUESTION]
    response(gateway("deepseek_v4"), input=history, tools=FUNCTIONS, reasoning={"context": context})
    assert prompt(scripted, "deepseek_v4").count("Pondering.") == kept


@pytest.mark.parametrize("kind", ["clear_tool_uses_20250919", "compact_20260112"])
def test_another_context_edit_is_refused_by_name(qwen, kind):
    reply = post(qwen, "messages", context_management={"edits": [{"type": kind}]})
    assert reply.status_code == 400 and kind in reply.text


def test_the_count_of_a_prompt_follows_its_truncation(qwen, scripted):
    scripted.play(FINE)
    body = {"input": [user(" word" * CONTEXT_LENGTH), *QUESTION], "truncation": "auto"}
    counted = post(qwen, "responses/input_tokens", **body).json()["input_tokens"]
    assert counted == response(qwen, **body)["usage"]["input_tokens"]


def test_tools_that_have_been_withdrawn_do_not_count_towards_the_limit(qwen, scripted):
    scripted.play(FINE)
    added = [{"definition": {"type": "function", "name": f"t{n}"}} for n in range(limits.TOOLS + 1)]
    updates = [
        {"type": "configuration_update", "tools": {"replace": some}}
        for some in (added[1:], added[:1])
    ]
    response(qwen, input=[*updates, *QUESTION])
    assert offered(scripted) == ["t0"]
    too_many = {"type": "configuration_update", "tools": {"add": added}}
    assert "more than" in refused(qwen, "responses", input=[too_many, *QUESTION])["message"]


def test_a_tool_from_the_history_is_enough_beside_a_hosted_one(qwen, scripted):
    scripted.play(FINE)
    tool = {"type": "tool_definition", "definition": ANTHROPIC_TOOLS[0]}
    added = {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    message(qwen, messages=[*QUESTION, added], tools=[hosted])
    assert offered(scripted) == [ANTHROPIC_TOOLS[0]["name"]]


def test_a_file_that_has_been_answered_is_no_longer_refused(qwen, scripted):
    scripted.play(FINE)
    sent = user([{"type": "input_file", "file_id": "file_1"}])
    reminder = {"type": "current_time_reminder", "current_time": "noon"}
    response(qwen, input=[sent, {"role": "assistant", "content": "Read."}, reminder])
    assert "[A file was here" in prompt(scripted)
    assert refused(qwen, "responses", input=[sent, reminder])["param"] == "input[0].content[0]"


def test_the_model_reads_a_formats_description_beside_that_of_its_schema(qwen, scripted):
    scripted.play(says("Hm.", "{}"))
    schema = {"type": "object", "description": "Inner."}
    answer = {"type": "json_schema", "name": "a", "description": "Outer.", "schema": schema}
    response(qwen, text={"format": answer})
    assert "Outer." in prompt(scripted) and "Inner." in prompt(scripted)


def test_a_number_that_a_stop_string_cuts_is_no_answer(qwen, scripted):
    scripted.play(says("Hm.", "12345\n"))
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "integer"}}}
    cut = post(qwen, "responses", text=text, stop="4")
    assert cut.json()["error"]["code"] == "invalid_output"
    assert response(qwen, text=text, stop="\n")["output"][-1]["content"][0]["text"] == "12345"


@pytest.mark.parametrize(
    ("route", "name", "value"),
    [
        ("responses", "functions", [{"name": "get_weather"}]),
        ("responses", "modalities", ["audio"]),
        ("chat/completions", "conversation", "conv_1"),
        ("chat/completions", "mcp_servers", [{"name": "sky"}]),
        ("messages", "prompt", "Hello"),
        ("responses", "input", [{"role": "assistant", "content": "", "tool_calls": [{"id": "c"}]}]),
        ("responses", "tools", ANTHROPIC_TOOLS),
        ("chat/completions", "tools", [{"type": "function", "function": ANTHROPIC_TOOLS[0]}]),
    ],
)
def test_what_another_api_takes_is_not_lost_in_silence(qwen, route, name, value):
    error = refused(qwen, route, **{name: value})
    assert error["param"].startswith(name) and "another API" in error["message"]


def test_truncation_keeps_the_users_question_when_an_agent_has_written_since(qwen, scripted):
    scripted.play(FINE)
    steps = [
        item
        for n in range(2)
        for item in (
            {"type": "function_call", "call_id": f"c{n}", "name": f"step{n}", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{n}", "output": " word" * 20_000},
        )
    ]
    report = {"type": "agent_message", "author": "scout", "content": "All clear."}
    response(qwen, input=[*QUESTION, *steps, report], truncation="auto")
    assert all(each in prompt(scripted) for each in (QUESTION[0]["content"], "step1", "All clear."))
    assert "step0" not in prompt(scripted)


BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "rain"}}}


@pytest.mark.parametrize(
    "bad",
    [
        {"name": "two words"},
        {"name": "odd", "strict": True, "parameters": BAD_SCHEMA},
        {"name": "odd", "parameters": []},
        {"name": "sky__get_weather"},
    ],
)
def test_a_found_tool_that_cannot_be_used_becomes_a_note(qwen, scripted, bad):
    scripted.play(FINE)
    tools = [bad, FUNCTIONS[1]]
    for item in (
        {"type": "tool_search_output", "call_id": "c", "tools": tools},
        {"type": "additional_tools", "tools": tools},
        {"type": "configuration_update", "tools": {"add": [{"definition": it} for it in tools]}},
    ):
        response(qwen, input=[*QUESTION, item], tools=[SKY])
        assert offered(scripted) == ["sky__get_weather", "write_file"]
        assert f"[The tool '{bad['name']}' was given here, but it cannot" in prompt(scripted)


def test_a_found_tool_in_a_namespace_takes_no_call_from_a_declared_one(qwen, scripted):
    scripted.play(says("Go.", calls=[("sky__get_weather", WEATHER[1])]))
    found = {"type": "additional_tools", "tools": [SKY]}
    declared = FUNCTIONS[0] | {"name": "sky__get_weather"}
    call = response(qwen, input=[found, *QUESTION], tools=[declared])["output"][-1]
    assert (call["name"], call.get("namespace")) == ("sky__get_weather", None)


def test_under_strict_tools_any_invalid_schema_in_a_history_becomes_a_note(gateway, scripted):
    service = gateway("qwen3", "--strict-tools")
    scripted.play(FINE)
    found = {"type": "additional_tools", "tools": [{"name": "odd", "parameters": BAD_SCHEMA}]}
    response(service, input=[found, *QUESTION])
    assert "[The tool 'odd'" in prompt(scripted)
    tool = {"type": "tool_definition", "definition": {"name": "odd", "input_schema": BAD_SCHEMA}}
    message(service, messages=[*QUESTION, system({"type": "tool_addition", "tool": tool})])
    assert "[The tool 'odd'" in prompt(scripted)


@pytest.mark.parametrize(
    ("route", "setting"),
    [
        ("responses", {"reasoning": {"effort": "ultra"}}),
        ("responses", {"text": {"format": {"type": "yaml"}}}),
        ("responses", {"text": {"format": {"type": "json_schema", "schema": BAD_SCHEMA}}}),
        ("messages", {"role": "system", "output_config": {"effort": "ultra"}}),
    ],
)
def test_an_unusable_setting_is_refused_only_while_it_is_new(qwen, scripted, route, setting):
    scripted.play(FINE)
    field = "input" if route == "responses" else "messages"
    history = [{"type": "configuration_update", **setting}, *QUESTION]
    new = post(qwen, route, **{field: history})
    assert new.status_code == 400 and f"{field}[0]." in new.text
    assert post(qwen, route, **{field: [*history, user("Hello?")]}).status_code == 200
    assert "was given here, but it cannot be used" in prompt(scripted)


def test_a_chat_call_of_an_unknown_type_is_shown_with_its_result(qwen, scripted):
    scripted.play(FINE)
    calls = [{"id": "c", "type": "hologram", "hologram": {"of": "rain"}}]
    result = {"role": "tool", "tool_call_id": "c", "content": "Shown."}
    assert qwen.chat([*QUESTION, {"role": "assistant", "tool_calls": calls}, result]).content
    assert call_text("qwen3", "hologram", {"of": "rain"}) in prompt(scripted)
    assert "<tool_response>\nShown." in prompt(scripted)


@pytest.mark.parametrize("format", ["harmony", "gemma4"])
def test_an_outsized_past_call_does_not_end_the_conversation(gateway, scripted, format):
    scripted.play(says("Hm.", "Fine.", format=format))
    deep = '{"a":' * 400 + '"innermost"' + "}" * 400
    call = {"type": "function_call", "call_id": "c", "name": "n" * 2000, "arguments": deep}
    response(gateway(format), input=[*QUESTION, call, *QUESTION])
    assert "innermost" in prompt(scripted, format)


def test_allowed_tools_may_name_a_hosted_or_withdrawn_tool_but_no_unknown_one(qwen, scripted):
    scripted.play(FINE)
    removal = {"type": "configuration_update", "tools": {"remove": [reference("write_file")]}}
    body = {"input": [removal, *QUESTION], "tools": [*FUNCTIONS, {"type": "web_search"}]}
    listed = [reference("get_weather"), reference("write_file"), {"type": "web_search"}]
    response(qwen, tool_choice={"type": "allowed_tools", "tools": listed}, **body)
    for typo in (reference("get_wether"), reference("skye", "namespace")):
        choice = {"type": "allowed_tools", "tools": [*listed, typo]}
        assert typo["name"] in refused(qwen, "responses", tool_choice=choice, **body)["message"]
    choice = {"type": "allowed_tools", "allowed_tools": {"tools": [{"function": {"name": "typo"}}]}}
    assert "'typo'" in refused(qwen, "chat/completions", tool_choice=choice)["message"]
