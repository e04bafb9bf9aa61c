"""What is remembered of a conversation never changes its prompt."""

import json
import random
import tracemalloc

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from parsers.caches import CACHES, DigestCache, digest_of, salted
from parsers.conversation import Conversation
from parsers.families.harmony.signatures import SIGNATURE_CACHE
from parsers.prompts import seal, tokeniser
from parsers.prompts.jinja import ChatTemplate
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
def test_the_ids_are_those_that_no_cache_would_give(kind, monkeypatch):
    chance = random.Random(kind)
    for messages in changing_history(chance, 6):
        conversation = Conversation(messages, TOOLS, chance.random() < 0.8)
        monkeypatch.setattr(tokeniser, "SEGMENT", 100)
        remembered = writer(kind).write(conversation)
        monkeypatch.setattr(tokeniser, "SEGMENT", 1 << 30)
        with salted(f"{kind} {chance.random()}"):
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
def test_a_makers_template_writes_what_it_does_in_transformers(name):
    source = checkpoints.template(name)
    template = ChatTemplate(source, NO_MARKERS, {})
    for talk in changing_history(random.Random(name), 6):
        messages = [on_the_wire(each) for each in talk if each.role != "system"]
        ours = template.render({"messages": messages, "tools": TOOLS})
        assert ours == by_jinja(source, messages, tools=TOOLS)


LOOP = "{% for m in messages %}BODY{% endfor %}{{ ns.a }}"
TOP = "{% set ns = namespace(a=0, b=messages | length) %}{% set count = messages | length %}"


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
        ChatTemplate(source, NO_MARKERS, {}).render({"messages": [{"role": "user"}]})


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
        hits = TOKEN_CACHE.hits
        writer(kind).write(Conversation(messages, TOOLS, True))
        assert TOKEN_CACHE.hits == hits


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
def test_small_prompts_take_no_more_memory_than_is_counted(salt):
    TOKEN_CACHE.resize(400 << 20)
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
    assert held < 1.2 * TOKEN_CACHE.size
