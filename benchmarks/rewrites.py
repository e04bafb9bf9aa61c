"""How many of granite's calls a rewrite saves: `python -m benchmarks.rewrites [TEMP [COPIES]]`.

granite is asked for a call, and what it writes is damaged as in `benchmarks.slips`. A proxy gives
the gateway that as the turn's first leg, and passes any later leg on to the hosted engine. A call
is the same if it equals the one that granite wrote unharmed. Damage may also fall on punctuation
inside a value, which no reader can notice, so every other reply is printed. Some questions are hard
enough for granite to spoil the call by itself, and each rewrite of those is printed too.
"""

import random
import sys
from collections import Counter

import httpx
from huggingface_hub import hf_hub_download

from parsers import Vocabulary
from tests.parsers.slips import near_tokens
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import Service
from tests.support.turns import tool

MODEL = "ibm-granite/granite-4.0-350m"
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("get_weather", city=TEXT, days=NUMBER),
    tool("bash", command=TEXT),
    tool("write_file", path=TEXT, content=TEXT),
    tool("send_mail", to=TEXT, subject=TEXT),
]
QUESTIONS = [
    *(f"What is the weather in {city} for 3 days?" for city in ("Oslo", "Lima", "São Paulo")),
    *(f"Run the command: {command}" for command in ("ls -la /srv", 'echo "hi there"', "df -h")),
    *(f"Write the file {name}" for name in ("a.txt with: two coats", 'b.py with: print("ok")')),
    *(f"Mail {who} with the subject Kiln is hot" for who in ("ann@example.com", "bo@example.org")),
]
HARD_QUESTIONS = [
    "Write the file index.html with a tiny HTML page in English, with the title Kiln",
    'Write the file c.json with: {"glaze": "ash", "cone": 9}',
    r'Run the command: grep -E "\d+\.\d+" "C:\new\log.txt"',
    'Write the file hi.py, which prints "hi" and then "bye"',
]
_SAMPLING = ("temperature", "max_tokens", "stop_token_ids", "structured_outputs")


def damaged(words, tokens, chance):
    """One token that has no letter or digit is dropped or replaced, or the turn stops at it."""
    places = [
        at
        for at, token in enumerate(tokens[:-1])
        if not any(map(str.isalnum, words.decode([token])))
    ]
    at = chance.choice(places)
    rest = chance.choice([[], near_tokens(words, tokens, at, chance), None])
    return tokens[:at] + (tokens[-1:] if rest is None else rest + tokens[at + 1 :])


def main(temperature=0.0, copies=8):
    words = Vocabulary.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    chance, counts, first_legs, written = random.Random(0), Counter(), [], []

    def relay(prompt):
        if first_legs:
            return Script(first_legs.pop())
        asked = proxy.requests[-1]
        body = {
            "token_ids": prompt,
            "sampling_params": {k: asked[k] for k in _SAMPLING if k in asked},
        }
        reply = httpx.post(f"{engine.url}/inference/v1/generate", json=body, timeout=120)
        [choice] = reply.raise_for_status().json()["choices"]
        written[:] = choice["token_ids"]
        return Script(choice["token_ids"], end=choice["finish_reason"])

    def ask(question):
        proxy.act(relay)
        messages = [{"role": "user", "content": question}]
        return gateway.chat(messages, tools=TOOLS, temperature=temperature, max_tokens=200)

    with (
        Service("engine", MODEL, ready="/health") as engine,
        ScriptedEngine(model=MODEL) as proxy,
        Service("serve", MODEL, "--engine", f"vllm={proxy.url}") as gateway,
    ):
        for question in QUESTIONS + HARD_QUESTIONS * (copies if temperature else 1):
            meant, tokens = ask(question).calls, [*written]
            if len(proxy.requests) > 1:
                counts["spoiled by granite", "same" if meant else "error"] += 1
                print(f"{question}: {meant or 'an error'}, from {words.decode(written)!r}")
            is_sound = meant and len(proxy.requests) == 1 and question in QUESTIONS
            for _ in range(copies if is_sound else 0):
                first_legs.append(damaged(words, tokens, chance))
                reply = ask(question)
                way = "written again" if len(proxy.requests) > 1 else "not written again"
                result = "error" if reply.error else "same" if reply.calls == meant else "another"
                counts[way, result] += 1
                if result == "another":
                    print(f"{way}: {reply.calls or reply.content}, in place of {meant}")
    print("| Turns | The same call | Another reply | Error |\n|---|---|---|---|")
    for way in ("not written again", "written again", "spoiled by granite"):
        cells = (str(counts[way, each]) for each in ("same", "another", "error"))
        print(f"| {way} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:2]), *map(int, sys.argv[2:]))
