"""The built-in tasks. A name is the task's group, a slash, and what sets it apart."""

from gateway.verify.scoring import Task
from gateway.verify.tools import (
    BOOLEAN,
    FILES,
    HOME,
    INTEGER,
    NUMBER,
    OFFICE,
    PROJECT,
    SHOP,
    STRING,
    TRAVEL,
    Json,
    array,
    one_of,
    record,
)

_Call = tuple[str, Json]


def _task(name: str, tools: tuple[Json, ...], question: str, *steps: _Call | str) -> Task:
    """`steps` are the calls of one solution, and then what the answer has to say."""
    calls = tuple(step for step in steps if not isinstance(step, str))
    return Task(name, tools, question, calls, tuple(s for s in steps if isinstance(s, str)))


def _weather(city: str) -> _Call:
    return "get_weather", {"city": city}


def _contact(name: str) -> _Call:
    return "find_contact", {"name": name}


def _order(order_id: str) -> _Call:
    return "get_order", {"order_id": order_id}


def _parcel(code: str) -> _Call:
    return "track_parcel", {"tracking_code": code}


def _price(item: str) -> _Call:
    return "get_price", {"item": item}


def _get(room: str) -> _Call:
    return "get_thermostat", {"room": room}


def _set(room: str, degrees: int) -> _Call:
    return "set_thermostat", {"room": room, "degrees": degrees}


def _read(path: str) -> _Call:
    return "read_file", {"path": path}


def _write(path: str, text: str) -> _Call:
    return "write_file", {"path": path, "text": text}


def _event(title: str, day: str, hour: int, *guests: str, online: bool) -> _Call:
    start = {"day": day, "hour": hour}
    return "create_event", {"title": title, "start": start, "guests": [*guests], "online": online}


def _invoice(customer: str, *lines: tuple[str, int, float], coupon: str | None = None) -> _Call:
    items = [{"sku": sku, "quantity": count, "unit_price": price} for sku, count, price in lines]
    return "send_invoice", {"customer": customer, "lines": items, "coupon": coupon}


def _file(name: str, path: str, text: str) -> Task:
    question = f"Write exactly this text to {path}, without the fence:\n```\n{text}\n```"
    return _task(name, PROJECT, question, _write(path, text))


def _json(name: str, question: str, value: Json, schema: Json | None = None) -> Task:
    """The question names each key, since not every server shows the model the schema."""
    return Task(name, (), question, value=value, fields=_response_format(schema))


def _response_format(schema: Json | None) -> Json:
    if schema is None:
        return {"response_format": {"type": "json_object"}}
    described = {"name": "answer", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


_ROOMS: _Call = ("list_rooms", {})

# fmt: off
TASKS = (
    _task("single/weather", TRAVEL, "How warm is it in Cairo right now, in Celsius?",
          _weather("Cairo"), "34"),
    _task("single/contact", TRAVEL, "Which city does my contact Tom live in?",
          _contact("Tom"), "Hanoi"),
    _task("single/accent", TRAVEL, "Where does my contact Zoë live?", _contact("Zoë"), "Quito"),
    _task("single/spanish", TRAVEL, "¿Cuántos grados Celsius hace ahora en Lima?",
          _weather("Lima"), "19"),
    _task("single/order", SHOP, "What is the tracking code of order B52?",
          _order("B52"), "LM-9083"),
    _task("single/digits", SHOP, "Which item is in order 0042?", _order("0042"), "rug"),
    _task("single/parcel", SHOP, "Where is the parcel KX-4471?", _parcel("KX-4471"), "Leipzig"),
    _task("single/product", SHOP, "Look up the price of the lamp. What do three cost?",
          _price("lamp"), "201"),
    _task("single/get", HOME, "What is the thermostat in the study set to?", _get("study"), "23"),
    _task("single/set", HOME, "Set the kitchen to twenty-one degrees.", _set("kitchen", 21)),
    _task("single/no-arguments", HOME, "Which rooms does the house have?",
          _ROOMS, "kitchen", "study", "attic"),
    _task("single/read", PROJECT, "Which port is set in config.toml?",
          _read("config.toml"), "6143"),

    _task("parallel/two-cities", TRAVEL, "Give me the Celsius temperatures in Oslo and in Hanoi.",
          _weather("Oslo"), _weather("Hanoi"), "13", "28"),
    _task("parallel/three-cities", TRAVEL, "How warm are Lima, Perth and Quito now, in Celsius?",
          _weather("Lima"), _weather("Perth"), _weather("Quito"), "19", "41", "16"),
    _task("parallel/two-tools", TRAVEL,
          "Where does my contact Ingrid live? Also, how many degrees Celsius is it in Cairo?",
          _contact("Ingrid"), _weather("Cairo"), "Perth", "34"),
    _task("parallel/sum", SHOP, "What do a kettle and a lamp cost together?",
          _price("kettle"), _price("lamp"), "110"),
    _task("parallel/orders", SHOP, "Which items are in the orders A17 and B52?",
          _order("A17"), _order("B52"), "kettle", "lamp"),
    _task("parallel/parcels", SHOP, "Where are the parcels LM-9083 and RG-2216?",
          _parcel("LM-9083"), _parcel("RG-2216"), "Antwerp", "Porto"),
    _task("parallel/set", HOME, "Set the kitchen to 20 degrees and the study to 18.",
          _set("kitchen", 20), _set("study", 18)),
    _task("parallel/get-and-set", HOME,
          "Set the study to 19 degrees, and tell me what the attic is set to.",
          _set("study", 19), _get("attic"), "14"),
    _task("parallel/write", PROJECT, 'Write "red" to a.txt and "blue" to b.txt, without quotes.',
          _write("a.txt", "red"), _write("b.txt", "blue")),

    _task("steps/contact-weather", TRAVEL,
          "How many degrees Celsius is it where my contact Maria lives?",
          _contact("Maria"), _weather("Lima"), "19"),
    _task("steps/two-contacts", TRAVEL,
          "Give me the Celsius temperatures where my contacts Tom and Ingrid live.",
          _contact("Tom"), _contact("Ingrid"), _weather("Hanoi"), _weather("Perth"), "28", "41"),
    _task("steps/condition", TRAVEL,
          "Check the weather in Oslo. If it is under 20 Celsius, give me Perth's temperature too.",
          _weather("Oslo"), _weather("Perth"), "41"),
    _task("steps/order-parcel", SHOP, "Where is the parcel of order A17 now?",
          _order("A17"), _parcel("KX-4471"), "Leipzig"),
    _task("steps/order-price", SHOP, "What does the item in order B52 cost?",
          _order("B52"), _price("lamp"), "67"),
    _task("steps/order-both", SHOP, "For order 0042, find the item's price and where it is now.",
          _order("0042"), _price("rug"), _parcel("RG-2216"), "125", "Porto"),
    _task("steps/failed-call", SHOP,
          "Get the tracking code of order C99. If there is no such order, get that of A17.",
          _order("C99"), _order("A17"), "KX-4471"),
    _task("steps/raise", HOME, "Check the kitchen's thermostat, then raise it by 2 degrees.",
          _get("kitchen"), _set("kitchen", 19)),
    _task("steps/match", HOME, "Set the attic to the same temperature as the study.",
          _get("study"), _set("attic", 23)),
    _task("steps/every-room", HOME, "Set every room of the house to 16 degrees.",
          _ROOMS, _set("kitchen", 16), _set("study", 16), _set("attic", 16)),
    _task("steps/threshold", HOME,
          "Check the study's thermostat. If it is above 20 degrees, set it to 18.",
          _get("study"), _set("study", 18)),
    _task("steps/follow", PROJECT, "Find the release's code name. Start at README.md.",
          _read("README.md"), _read("notes/release.txt"), "Marmalade"),
    _task("steps/extract", PROJECT,
          "Read config.toml, and write its port number, and nothing else, to port.txt.",
          _read("config.toml"), _write("port.txt", "6143")),
    _task("steps/edit", PROJECT, "Change the port in config.toml to 7000. Keep the rest as it is.",
          _read("config.toml"), _write("config.toml", 'host = "db.internal"\nport = 7000\n')),
    _task("steps/missing-file", PROJECT,
          "Which port is set in local.toml? If that file is missing, look in config.toml.",
          _read("local.toml"), _read("config.toml"), "6143"),

    _file("files/quotes", "quote.txt", 'He said "it\'s fine" and left.'),
    _file("files/backslashes", "path.txt", r"C:\temp\new\report.txt"),
    _file("files/python", "greet.py", 'def greet(name):\n    print(f"Hello, {name}!")'),
    _file("files/json", "data.json", '{"name": "Ada", "tags": ["a", "b"], "ok": true}'),
    _file("files/unicode", "hello.txt", "Grüße, 世界 🌍"),
    _file("files/html", "link.html", '<a href="/q?a=1&b=2">Next</a>'),
    _file("files/regex", "pattern.txt", r"^\d+\.\d{2}\s*$"),
    _file("files/shell", "run.sh", "echo \"$HOME\" | sed 's/a/b/' > out.txt"),
    _file("files/markup", "tags.md", "A call ends with </tool_call> in this format."),
    _task("files/copy", PROJECT, "Copy motto.txt to copy.txt, exactly.",
          _read("motto.txt"), _write("copy.txt", FILES["motto.txt"])),
    _task("files/read-html", PROJECT, "Which room number does page.html give?",
          _read("page.html"), "418"),
    _task("files/read-markup", PROJECT, "Which locker number does chat.log give?",
          _read("chat.log"), "952"),

    _task("nested/event", OFFICE, 'Add an online event "Review" on Tuesday at 14:00, with Ana.',
          _event("Review", "tue", 14, "Ana", online=True)),
    _task("nested/guests", OFFICE,
          'Add an in-person event "Lunch" on Friday at noon, with Bo, Cy and Di.',
          _event("Lunch", "fri", 12, "Bo", "Cy", "Di", online=False)),
    _task("nested/empty-list", OFFICE,
          'Add an event "Focus" on Monday at 9:00. It has no guests, and is not online.',
          _event("Focus", "mon", 9, online=False)),
    _task("nested/afternoon", OFFICE, 'Add an online event "Demo" on Thursday at 4 pm, with Eve.',
          _event("Demo", "thu", 16, "Eve", online=True)),
    _task("nested/two-events", OFFICE,
          'Add two online events "Sync" with Raj: on Monday at 10:00 and on Wednesday at 11:00.',
          _event("Sync", "mon", 10, "Raj", online=True),
          _event("Sync", "wed", 11, "Raj", online=True)),
    _task("nested/null", OFFICE, "Invoice Acme for 3 of SKU P1 at 20 each, with no coupon.",
          _invoice("Acme", ("P1", 3, 20))),
    _task("nested/lines", OFFICE,
          "Send Birch one invoice for 2 of SKU K7 at 4.5 each and 10 of SKU M2 at 0.25 each. "
          "There is no coupon.",
          _invoice("Birch", ("K7", 2, 4.5), ("M2", 10, 0.25))),
    _task("nested/coupon", OFFICE, "Invoice Cedar for one of SKU Z9 at 99.99, with coupon SPRING.",
          _invoice("Cedar", ("Z9", 1, 99.99), coupon="SPRING")),
    _task("nested/digits", OFFICE,
          "Invoice Dune for a dozen of SKU 00731 at 8 each, with coupon 2025.",
          _invoice("Dune", ("00731", 12, 8), coupon="2025")),

    _json("json/flat", 'Nora is 52. Give her "name" and "age" as JSON.',
          {"name": "Nora", "age": 52}, record(name=STRING, age=INTEGER)),
    _json("json/enum",
          'A review says: It broke in a day. Give its "tone" as JSON: positive or negative.',
          {"tone": "negative"}, record(tone=one_of("positive", "negative"))),
    _json("json/list", 'Sort 31, 4 and 15 from low to high. Give the list as "sorted" in JSON.',
          {"sorted": [4, 15, 31]}, record(sorted=array(INTEGER))),
    _json("json/nested",
          'Omar lives in Graz, postcode 8010. Give JSON with his "name", and an "address" that '
          'has "city" and "postcode".',
          {"name": "Omar", "address": {"city": "Graz", "postcode": "8010"}},
          record(name=STRING, address=record(city=STRING, postcode=STRING))),
    _json("json/records",
          'Tea costs 2.5 and cake costs 4. Give JSON with "items", in that order, each with its '
          '"name" and "price".',
          {"items": [{"name": "tea", "price": 2.5}, {"name": "cake", "price": 4}]},
          record(items=array(record(name=STRING, price=NUMBER)))),
    _json("json/null",
          'Ticket 88 is open and has no owner. Give JSON with its "id", whether it is "open", '
          'and its "owner" or null.',
          {"id": 88, "open": True, "owner": None},
          record(id=INTEGER, open=BOOLEAN, owner={"type": ["string", "null"]})),
    _json("json/no-schema", 'What is 12 times 12? Answer in JSON, with only the integer "result".',
          {"result": 144}),
    _json("json/escapes", r'The log is in D:\logs\new.txt today. Give that "path" as JSON.',
          {"path": r"D:\logs\new.txt"}, record(path=STRING)),
    Task("json/after-a-call", TRAVEL,
         'Look up the weather in Perth, then give its temperature as "celsius" in JSON.',
         (_weather("Perth"),), value={"celsius": 41},
         fields=_response_format(record(celsius=INTEGER))),

    _task("no-tool/capital", TRAVEL, "What is the capital of France?", "Paris"),
    _task("no-tool/translate", TRAVEL, "What is the German word for water?", "Wasser"),
    _task("no-tool/arithmetic", SHOP, "What is 150 plus 275? Answer in digits.", "425"),
    _task("no-tool/given", SHOP, "I paid 240 euros for two chairs. What did each cost?", "120"),
    _task("no-tool/near-a-tool", HOME, "At how many degrees Fahrenheit does water boil?", "212"),
    _task("no-tool/code", PROJECT, "Which Python keyword starts an anonymous function?", "lambda"),
)
# fmt: on
