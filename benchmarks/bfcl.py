"""A sample of the Berkeley Function Calling Leaderboard, sent by `burstgate verify`.

    python -m benchmarks.bfcl ITEMS URL [URL...] [flags of verify]

The items are evenly spaced within each of five categories. The questions, the right answers and the
checker are the work of the Gorilla project at UC Berkeley, under the Apache License 2.0, and are
fetched from its package. An irrelevant question is right if its reply is an answer, which is
stricter than BFCL's own rule that anything but a call will do.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

from gateway.verify.kinds import arguments_of
from gateway.verify.replies import ServerReply
from tests.support.packages import unpacked

PACKAGE = unpacked("bfcl-eval==2026.3.23")
CATEGORIES = ("simple_python", "multiple", "parallel", "live_simple", "irrelevance")

# The checker asks a table of models whether dots in names became underscores. That table's module
# imports every provider's SDK.
sys.path.append(str(PACKAGE))
sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(
    MODEL_CONFIG_MAPPING={"any": SimpleNamespace(underscore_to_dot=True)}
)
from bfcl_eval.constants.enums import Language  # noqa: E402
from bfcl_eval.constants.type_mappings import GORILLA_TO_OPENAPI  # noqa: E402
from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker  # noqa: E402


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def sample(category, count):
    data, name = PACKAGE / "bfcl_eval/data", f"BFCL_v4_{category}.json"
    items = read_lines(data / name)
    answers = [] if category == "irrelevance" else read_lines(data / "possible_answer" / name)
    truths = {each["id"]: each["ground_truth"] for each in answers}
    chosen = (items[number * len(items) // count] for number in range(count))
    return [item | {"category": category, "truth": truths.get(item["id"])} for item in chosen]


def as_json_schema(schema):
    """BFCL names its types as Python does."""
    schema = schema | {"type": GORILLA_TO_OPENAPI.get(schema.get("type"), "string")}
    if "items" in schema:
        schema["items"] = as_json_schema(schema["items"])
    if "properties" in schema:
        schema["properties"] = {k: as_json_schema(v) for k, v in schema["properties"].items()}
    return schema


def request(item):
    def tool(function):
        name, schema = function["name"].replace(".", "_"), as_json_schema(function["parameters"])
        return {"type": "function", "function": function | {"name": name, "parameters": schema}}

    return {"messages": item["question"][0], "tools": [tool(each) for each in item["function"]]}


def is_right(item, reply):
    if item["truth"] is None:
        return reply["kind"] == "answer"
    if reply["kind"] not in ("call", "off_schema"):
        return False
    calls = [{call["name"]: arguments_of(call)} for call in ServerReply(reply["message"]).calls]
    category, truth = item["category"], item["truth"]
    return ast_checker(item["function"], calls, truth, Language.PYTHON, category, "any")["valid"]


def main(total, *arguments):
    count = int(total) // len(CATEGORIES)
    items = [item for category in CATEGORIES for item in sample(category, count)]
    by_name = {f"line {number}": item for number, item in enumerate(items, 1)}
    with tempfile.TemporaryDirectory() as folder:
        is_kept = "--save" in arguments
        saved = Path(arguments[arguments.index("--save") + 1] if is_kept else f"{folder}/run")
        command = [sys.executable, "-m", "gateway", "verify", *arguments, "--requests", "-"]
        bodies = "\n".join(json.dumps(request(item)) for item in items)
        status = subprocess.run([*command, "--save", saved], input=bodies, text=True).returncode
        if status not in (0, 1):
            sys.exit(status)
        right = defaultdict(Counter)
        for line in read_lines(saved):
            item = by_name[line["name"]]
            right[line["url"]][item["category"]] += is_right(item, line["replies"][0])
    for url, counts in right.items():
        each = ", ".join(f"{category} {counts[category]}" for category in CATEGORIES)
        print(f"{url}: {counts.total()} of {len(items)} right ({each})")


if __name__ == "__main__":
    main(*sys.argv[1:])
