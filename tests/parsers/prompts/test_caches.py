"""What is remembered of a conversation never changes its prompt."""

import cProfile
import json
import pstats
import random
import tracemalloc

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from parsers.caches import CACHES, DigestCache, SourceCache, digest_of, salted
from parsers.conversation import Conversation
from parsers.families.harmony.signatures import SIGNATURE_CACHE
from parsers.prompts import history, recall, seal, stretches, tokeniser
from parsers.prompts.jinja import ChatTemplate, TemplateRefusal
from parsers.prompts.recall import MESSAGE_CACHE, Recall
from parsers.prompts.stretches import STRETCH_CACHE
from parsers.prompts.tokeniser import TOKEN_CACHE
from parsers.vocabulary import Vocabulary
from tests.parsers.prompts.samples import (
    KINDS,
    assistant,
    call,
    result,
    system,
    user,
    vocabulary_of,
    writer,
)
from tests.support import checkpoints
from tests.support.turns import TOOLS

NO_MARKERS = seal.Seal(Vocabulary.from_pieces({}, {}))


@pytest.fixture
def short_stretches(monkeypatch):
    monkeypatch.setattr(stretches, "STRETCH", 2)
    monkeypatch.setattr(recall, "STRETCH", 3)


def changing_history(chance, steps):
    """It mostly grows, as an agent's does. Now and then an old message is cleared or dropped."""
    rounds = [[user("Go.")]]
    for step in range(steps):
        calls = [call(f"{step}.{n}", "get_weather", {"city": step}) for n in range(1 + step % 2)]
        more = [assistant("", f"Step {step}.", calls), *(result(c.id, f"é{c.id}") for c in calls)]
        others = [[system(f"Hurry {step}.")], [assistant(f"Done {step}.", "So."), user("More.")]]
        rounds.append(more + chance.choice([[], [], *others]))
        if chance.random() < 0.2:
            rounds[chance.randrange(len(rounds))] = [user(f"Cleared at {step}.")]
        yield [message for each in rounds for message in each]


@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_those_that_no_cache_would_give(kind, short_stretches, monkeypatch):
    chance = random.Random(kind)
    for messages in changing_history(chance, 10):
        conversation = Conversation(messages, TOOLS, chance.random() < 0.8)
        monkeypatch.setattr(tokeniser, "SEGMENT", 100)
        remembered = writer(kind).write(conversation)
        monkeypatch.setattr(tokeniser, "SEGMENT", 1 << 30)
        with salted(f"{kind} {chance.random()}"), monkeypatch.context() as uncached:
            uncached.setattr(recall, "STRETCH", 1 << 30)
            uncached.setattr(stretches, "STRETCH", 1 << 30)
            assert writer(kind).write(conversation) == remembered
        assert json.loads(remembered.ids.json) == remembered.tokens


def by_jinja(source, messages, **variables):
    [text], _ = render_jinja_template([messages], chat_template=source, **variables)
    return text


def on_the_wire(message):
    fields = {"role": message.role, "content": message.content, "tool_call_id": message.call_id}
    functions = ({"name": c.name, "arguments": json.loads(c.arguments)} for c in message.calls)
    calls = [{"id": "abcdefghi", "type": "function", "function": each} for each in functions]
    return (
        fields | {"reasoning_content": message.reasoning} | ({"tool_calls": calls} if calls else {})
    )


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_8", "qwen3_coder", "glm5_3", "gemma4_v10", "nemotron_3_nano"]
)
def test_a_makers_template_writes_what_it_does_in_transformers(name, short_stretches):
    source = checkpoints.template(name)
    template = ChatTemplate(source, NO_MARKERS, {})
    for talk in changing_history(random.Random(name), 12):
        messages = [on_the_wire(each) for each in talk if each.role != "system"]
        ours = template.render({"messages": messages, "tools": TOOLS})
        assert ours == by_jinja(source, messages, tools=TOOLS)


LOOP = "{% for m in messages %}BODY{% endfor %}{{ ns.a }}"
ONWARD, END = "{% for k in range(loop.index, messages | length) %}", "{% endfor %}"
TOP = "{% set ns = namespace(a=0, b=messages | length) %}{% set count = messages | length %}"


@pytest.mark.parametrize(
    ("top", "body", "is_remembered"),
    [
        ("", "{{ m.v }}{{ loop.index }}{{ loop.first }}{{ loop.last }}", True),
        ("", "{{ (loop.previtem or m).v }}{{ (loop.nextitem or m).v }}", True),
        ("", "{{ messages[loop.index0 - 1].v }}{{ messages[loop.index0 + 1] }}", True),
        ("", "{% set ns.a = ns.a + 1 %}{{ ns.a }}", True),
        ("", "{% set ns.a = m.v %}{% if m.v == 1 %}{% continue %}{% endif %}x", True),
        ("{% set n = count - 4 %}", "{{ loop.index0 > n }}{{ loop.index == n }}", True),
        ("{% set ns.b = count - 5 %}", "{{ loop.index <= ns.b }}", True),
        ("", "{% for x in [1, 2] if loop.index > 3 %}{{ loop.index }}{% endfor %}", True),
        ("", "{{ loop.index > ns.b }}{{ ns.b }}", False),
        ("{% set alias = ns %}", "{{ loop.index > ns.b }}{{ alias.b }}", False),
        ("{% set alias = ns %}", "{% set alias.a = m.v %}{{ ns.a }}", False),
        ("", "{{ ns }}", False),
        ("", "{{ count }}", False),
        ("{% macro f() %}{{ count }}{% endmacro %}", "{{ f() }}", False),
        ("{% macro f() %}{{ messages[-1] }}{% endmacro %}", "{{ f() }}", False),
        ("{% macro f(x) %}{{ x.v }}{% endmacro %}", "{{ f(m) }}", True),
        ("{% macro f() %}{{ count }}{% endmacro %}{% set g = f %}", "{{ g() }}", False),
        ("", "{{ loop.revindex }}", False),
        ("", "{{ loop.cycle('a', 'b', 'c') }}", False),
        ("", "{{ messages[loop.index0 + 4] }}{{ messages[loop.index0 // 2] }}", True),
        ("", "{{ messages[loop.index0 - 6] }}", True),
        ("", "{{ messages[-2] }}", False),
        ("", "{{ messages[99] }}{{ messages[2:9] }}", False),
        ("", "{{ messages[true] }}", False),
        ("{% macro f(at) %}{{ messages[at] }}{% endmacro %}", "{{ f(loop.index) }}", False),
        ("", "{% set messages = [count] %}{{ messages[0] }}", False),
        ("", ONWARD + "{{ k }}{% if messages[k].v is string %}{% break %}{% endif %}" + END, True),
        ("", ONWARD + "{{ k }}{% if loop.index > 3 %}{% break %}{% endif %}" + END, True),
        ("", ONWARD + "{{ loop.length }}{% break %}" + END, False),
        ("", ONWARD + "{{ k }}" + END, False),
        (
            "{% macro f(x) %}{% set ns = namespace(a=x) %}{{ ns.a }}{% endmacro %}",
            "{{ f(m.v) }}",
            True,
        ),
        ("", "{% if m.v == 1 %}{% set count = 0 %}{% endif %}{{ count }}", False),
        ("", "{% set ns.a %}{{ m.v }}{{ loop.index }}{% endset %}{{ ns.a }}", True),
        ("{% set kwargs = 7 %}", "{% for x in [1] %}{{ kwargs }}{% endfor %}", False),
        ("", "{{ m.v }}{% if loop.index > 6 %}{% break %}{% endif %}", False),
        ("{% set turns = cycler(1, 2, 3) %}", "{{ turns.next() }}", False),
    ],
)
def test_a_loop_is_remembered_only_under_all_that_it_reads(
    top, body, is_remembered, short_stretches
):
    source = TOP + top + LOOP.replace("BODY", body)
    template, chance, messages = ChatTemplate(source, NO_MARKERS, {}), random.Random(body), []
    hits = STRETCH_CACHE.hits
    for _ in range(25):
        messages = [*messages, {"v": 1}]
        messages[chance.randrange(len(messages))] = {"v": chance.choice([1, 1.0, True, "1"])}
        assert template.render({"messages": messages}) == by_jinja(source, messages)
    assert (STRETCH_CACHE.hits > hits) == is_remembered
    while messages := messages[:-1]:
        assert template.render({"messages": messages}) == by_jinja(source, messages)


@pytest.mark.parametrize(
    ("source", "is_remembered"),
    [
        ("{% set vs = messages | map(attribute='w') | list %}{% for v in vs %}{{ not v }}", False),
        ("{% set first = messages[0] %}{% for m in messages %}{{ first.v }}{{ m.v }}", True),
        ("{% for messages in messages %}" + ONWARD + "{{ k }}{% break %}" + END, False),
    ],
)
def test_a_template_can_treat_a_message_as_any_dict(source, is_remembered, short_stretches):
    template, hits = ChatTemplate(source + END, NO_MARKERS, {}), STRETCH_CACHE.hits
    for first in (0, 0, 1):
        plain = [{"v": v} for v in (first, *range(9))]
        ours = template.render({"messages": [*map(stretches.Fields, plain)]})
        assert ours == by_jinja(source + END, plain)
    assert (STRETCH_CACHE.hits > hits) == is_remembered


@pytest.mark.parametrize("target", ["m.role", "a, m.role"])
def test_a_template_cannot_change_a_message(target):
    source = LOOP.replace("BODY", "{% set " + target + " %}xy{% endset %}")
    message = stretches.Fields({"role": "user"})
    with pytest.raises(TemplateRefusal, match="non-namespace"):
        ChatTemplate(TOP + source, NO_MARKERS, {}).render({"messages": [message]})
    assert message == {"role": "user"}


def test_the_headers_of_harmonys_calls_are_counted_and_kept_apart_by_salt():
    SIGNATURE_CACHE.resize(16 << 20)

    def write(salt):
        size, misses = SIGNATURE_CACHE.size, SIGNATURE_CACHE.misses
        with salted(salt):
            writer("bare:harmony").write(
                Conversation([assistant(calls=[call("a", "é" * 900, {})])])
            )
        return SIGNATURE_CACHE.size - size > 900, SIGNATURE_CACHE.misses - misses

    assert [write(salt) for salt in ("own", "own", "other")] == [(True, 1), (False, 0), (True, 1)]


@pytest.mark.parametrize(
    "body",
    [
        "{% set i = loop.index %}{% if ns.b and m.v %}{% set ns.b = 0 %}{{ i }}{% endif %}",
        "{% set i = m.v %}{% if ns.b and i %}{{ loop.index }}{% endif %}",
        "{% set ns.a = ns.a + 1 %}{% if m.v and ns.b %}{{ ns.a }}{% endif %}",
        "{% set i = turns.next() %}{% if m.v and ns.b %}{{ i }}{% endif %}",
        "{% set ns = m %}{% if m.v and count %}{{ ns.v }}{% endif %}",
        "{% if not ns.a and m.v %}{% set ns.a = 1 %}x{% else %}y{% endif %}",
    ],
)
def test_a_search_that_is_cut_short_writes_the_same(body):
    source = TOP + "{% set turns = cycler(1, 2, 3) %}" + LOOP.replace("BODY", body)
    messages = [{"v": v} for v in (0, 1, 0, 2, 3)]
    ours = ChatTemplate(source, NO_MARKERS, {}).render({"messages": messages})
    assert ours == by_jinja(source, messages)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[0].clear() }}",
        "{{ messages[0].__class__.__name__ }}",
        "{{ messages[0].update(role='system') }}",
        "{% for m in messages %}{{ loop._iterable.append(1) }}{% endfor %}",
        "{% set ns = namespace(a=1) %}{{ ns._Namespace__attrs.clear() }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
    ],
)
def test_the_sandboxs_short_cuts_open_nothing(source):
    with pytest.raises(Exception, match="unsafe"):
        ChatTemplate(source, NO_MARKERS, {}).render(
            {"messages": [stretches.Fields({"role": "user"})]}
        )


@pytest.mark.parametrize(
    "kind", ["bare:harmony", "qwen3_5_think", "deepseekv3", "bare:deepseek_v4"]
)
def test_the_next_turn_tokenises_only_what_is_new(kind, monkeypatch):
    messages = [user("Go.")]
    for n in range(300):
        text = f"{kind} says {n}. " * (2000 if n == 7 else 1)
        messages += [assistant("", f"Why {n}.", [call("a", "f", {"n": n})]), result("a", text)]
    writer(kind).write(Conversation(messages[:-2], TOOLS, True))
    tokenised, encode = [], vocabulary_of(kind).encode_text
    monkeypatch.setattr(
        vocabulary_of(kind), "encode_text", lambda text: tokenised.append(text) or encode(text)
    )
    writer(kind).write(Conversation(messages, TOOLS, True))
    assert 0 < len("".join(tokenised)) < 200 + tokeniser.SEGMENT
    with salted("another tenant"):
        hits = [cache.hits for cache in (TOKEN_CACHE, STRETCH_CACHE, MESSAGE_CACHE)]
        writer(kind).write(Conversation(messages, TOOLS, True))
        assert [cache.hits for cache in (TOKEN_CACHE, STRETCH_CACHE, MESSAGE_CACHE)] == hits


@pytest.mark.parametrize("kind", ["qwen3_5_think", "bare:deepseek_v4"])
def test_the_next_turn_parses_only_the_last_calls(kind, monkeypatch):
    def rounds(count):  # new objects each time, as a request's are
        messages = [user("Go.")]
        for n in range(count):
            messages += [assistant("", "", [call("a", "f", {kind: n})]), result("a", f"It is {n}.")]
        return Conversation(messages, TOOLS, True)

    writer(kind).write(rounds(100))
    parsed, parse = [], history.parameters
    monkeypatch.setattr(history, "parameters", lambda call: parsed.append(call) or parse(call))
    writer(kind).write(rounds(101))
    assert 0 < len(parsed) <= recall.STRETCH


# V4.1's templates rebuild the list of messages, so no part of their work can be told apart.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "4_1_flash" not in kind])
def test_the_next_turn_takes_few_steps_for_an_old_message(kind):
    messages = [user(kind)]
    for n in range(151):
        calls = [call(f"{n}{each}", "f", {"n": n}) for each in "abc"[: 1 + n % 3]]
        messages += [assistant("So.", "Why.", calls), *(result(each.id, "Yes.") for each in calls)]
    writer(kind).write(Conversation(messages[:-2], TOOLS, True))
    with cProfile.Profile() as profile:
        writer(kind).write(Conversation(messages, TOOLS, True))
    assert pstats.Stats(profile).total_calls < 100 * len(messages)


def test_a_change_at_the_top_leaves_most_of_the_rest_remembered():
    chance = random.Random(1)
    talk = [say("word " * chance.randrange(5, 80)) for _ in range(300) for say in (user, assistant)]
    writer("qwen3").write(Conversation([system("It is noon."), *talk]))
    hits, misses = TOKEN_CACHE.hits, TOKEN_CACHE.misses
    writer("qwen3").write(Conversation([system("It is later. " * 40), *talk]))
    assert TOKEN_CACHE.hits - hits > 4 * (TOKEN_CACHE.misses - misses)


def test_every_byte_of_a_long_source_counts():
    sources = [b"a" * at + b"b" + b"a" * (4200 - at) for at in range(4201)]
    assert len(set(map(digest_of, sources))) == len(sources)


def test_a_cache_keeps_within_its_bytes_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setitem(CACHES, "test", None)
    cache = DigestCache("test", 10_000, len)
    for n in [*range(20), 19, 0]:
        assert cache.get(b"%d" % n, lambda n=n: chr(n) * 1000) == chr(n) * 1000
        assert cache.size <= 10_000
    assert cache.get(b"huge", lambda: "x" * 20_000) == "x" * 20_000
    assert (cache.hits, cache.misses, cache.size > 8000) == (1, 22, True)


@pytest.mark.parametrize("salt", ["", "👋" * 1000], ids=["short", "longest"])
def test_small_prompts_take_no_more_memory_than_is_counted(salt, monkeypatch):
    monkeypatch.setitem(CACHES, "test", None)
    cache = SourceCache("test", 1 << 18)
    monkeypatch.setattr(tokeniser, "TOKEN_CACHE", cache)
    tokenise = tokeniser.Tokeniser(vocabulary_of("qwen3")).tokenise
    tokenise("Warm up.", 100)
    tracemalloc.start()
    try:
        for n in range(600):
            with salted(f"{n}{salt}"):
                tokenise(f"Hello {n}.", 100)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1.2 * cache.size


@pytest.mark.parametrize("value", ["text", [[]] * 300, {f"key {n}": {} for n in range(100)}])
def test_parsed_calls_take_no_more_memory_than_is_counted(value, monkeypatch):
    monkeypatch.setitem(CACHES, "test", None)
    monkeypatch.setattr(recall, "MESSAGE_CACHE", cache := SourceCache("test", 1 << 20))
    parse = Recall(lambda message: stretches.Fields(history.parameters(message.calls[0])))
    tracemalloc.start()
    try:
        parse([assistant("", "", [call(f"{n}", "f", {"v": value})]) for n in range(320)])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.5 * cache.size < held < 1.2 * cache.size


def test_two_sources_with_one_hash_are_told_apart(monkeypatch):
    monkeypatch.setitem(CACHES, "test", None)
    cache, sources = SourceCache("test", 10_000), [-1, -2, -2, -1]
    assert hash(-1) == hash(-2)
    for _ in range(2):
        assert [*cache.get("", sources, lambda n: (str(n), 1))] == ["-1", "-2", "-2", "-1"]
