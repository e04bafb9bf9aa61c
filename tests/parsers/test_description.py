import re
from pathlib import Path

import pytest

from parsers.description import FormatDescription

GOOD = 'name = "mine"\n[calls]\ncall = "<c>{name}:{arguments}</c>"\n'


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("name =", "this is not TOML"),
        ('name = "mine"', "calls: add this key"),
        (f"stop = []\n{GOOD}", "stop: there is no such key; use name, calls, stops"),
        (f'stops = "</s>"\n{GOOD}', "stops: make this a list of strings"),
        (f'awaits = "</s>"\n{GOOD}', "awaits: name one of the stops"),
        (f"answer = 3\n{GOOD}", "answer: make this a table"),
        (GOOD.replace("mine", "my own"), "name: make this one word"),
        (f'{GOOD}body = "xml"', "calls.body: make this one of json, tagged"),
        (f'{GOOD}parallel = "no"', "calls.parallel: make this true or false"),
        (GOOD.replace("{name}", "{nme}"), "calls.call: write {name}, and after it {arguments}"),
        (GOOD.replace(":", "{key}"), "calls.call: take out {key}"),
        (GOOD.replace("<c>", ""), "calls.open: give the markup that tells a call from an answer"),
        (f'{GOOD}body = "tagged"', "calls.parameter: write {key}, and after it {value}"),
        (f'{GOOD}body = "tagged"\nparameter = "<{{key}}>{{value}}"', "markup on both sides"),
        (f'{GOOD}parameter = "<{{key}}>{{value}}</>"', "calls.parameter: leave this out"),
        (f'{GOOD}body = "python"', "round brackets"),
        (f'{GOOD}[reasoning]\nopen = "<r>"', "reasoning.close: give the markup"),
    ],
)
def test_a_mistake_in_a_file_gets_its_key_and_what_to_change(text, complaint):
    with pytest.raises(ValueError, match=re.escape(complaint)):
        FormatDescription.from_toml(text)


def test_the_manuals_files_are_valid():
    page = (Path(__file__).parents[2] / "docs/reference/format-files.md").read_text(
        encoding="utf-8"
    )
    assert [
        FormatDescription.from_toml(text)
        for text in re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    ]
