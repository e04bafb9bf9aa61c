import json

import pytest

from gateway.verify.client import CannotVerify
from gateway.verify.saved import read_requests

BODIES = [
    {"messages": [{"role": "user", "content": text}], "top_k": 1} for text in ("é\u2028#", "b")
]
A, B = (json.dumps(body, ensure_ascii=False) for body in BODIES)


def lines(wrap):
    return "\n".join(json.dumps(wrap(body)) for body in BODIES).encode()


FILES = {
    "clean": f"{A}\n{B}\n".encode(),
    "blank lines and comments": f"\n# mine\n{A}  \n\n// too\n{B}".encode(),
    "Notepad": f"{A}\r\n{B}\r\n".encode("utf-8-sig"),
    "PowerShell": f"{A}\r\n{B}\r\n".encode("utf-16"),
    "two files joined": f"\ufeff{A}\ufeff{B}".encode(),
    "an array": json.dumps(BODIES, indent=2).encode(),
    "an array on one line": json.dumps(BODIES).encode(),
    "jq": "\n".join(json.dumps(body, indent=2) for body in BODIES).encode(),
    "trailing commas": f"{A},\n{B},\n".encode(),
    "a batch": lines(lambda body: {"custom_id": "1", "method": "POST", "body": body}),
    "a log": lines(lambda body: {"at": 1, "request": {"body": json.dumps(body)}}),
    "an SDK call": lines(lambda body: {"messages": body["messages"], "extra_body": {"top_k": 1}}),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    (file := tmp_path / "saved").write_bytes(FILES[name])
    requests = read_requests(file)
    assert [each.body for each in requests] == BODIES
    assert requests[0].name != requests[1].name


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n\n", "has no requests"),
        (f"{B}\n\n{B[:20]}".encode(), "line 3, column .*not JSON"),
        (f'{B}\n{{"input": "Hi"}}'.encode(), 'line 2: .* needs a list of "messages"'),
        (b'{"messages": ["Hi"]}', "line 1: each message has to be an object"),
        (b'{"messages": [{}], "tools": [{"name": "f"}]}', "line 1: its tools"),
        (b'{"messages": [{}], "functions": [{"name": "f", "parameters": "{}"}]}', "its tools"),
        (b'{"seed": %b}' % (b"1" * 5000), "line 1.*Too long a number"),
        (b'{"body": "{\\"messages"}', "line 1: the text of its body is not JSON"),
        (f'{B}\n"é"'.encode("latin-1"), "line 2: this is not UTF-8"),
        (b'{"a":' * 100_000, "line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, message):
    (file := tmp_path / "saved").write_bytes(data)
    with pytest.raises(CannotVerify, match=message):
        read_requests(file)
