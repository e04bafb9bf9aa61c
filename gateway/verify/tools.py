"""The tools of the built-in tasks, and the small world that they act on.

The facts are made up, so a model can learn them only from the tools. Every schema is one that
OpenAI's strict mode accepts. Tasks share a few sets of tools, so their prompts share prefixes.
"""

import json
import posixpath
from collections.abc import Mapping
from typing import Any, TypeVar

Json = dict[str, Any]
_T = TypeVar("_T")

STRING, INTEGER, NUMBER, BOOLEAN = (
    {"type": name} for name in ("string", "integer", "number", "boolean")
)


def record(**properties: Json) -> Json:
    """The schema of an object with exactly these properties."""
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def array(items: Json) -> Json:
    return {"type": "array", "items": items}


def one_of(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


def _tool(name: str, description: str, /, **parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": record(**parameters)}
    return {"type": "function", "function": function}


TRAVEL = (
    _tool("get_weather", "Get the current temperature in a city.", city=STRING),
    _tool("find_contact", "Look up the city where a contact lives, by first name.", name=STRING),
)
SHOP = (
    _tool("get_order", "Get an order's item and tracking code.", order_id=STRING),
    _tool("track_parcel", "Find where a parcel is now.", tracking_code=STRING),
    _tool("get_price", "Get the price of an item in euros.", item=STRING),
)
HOME = (
    _tool("list_rooms", "List the rooms of the house."),
    _tool("get_thermostat", "Get a room's set temperature.", room=STRING),
    _tool("set_thermostat", "Set a room's temperature in Celsius.", room=STRING, degrees=INTEGER),
)
PROJECT = (
    _tool("read_file", "Read a text file.", path=STRING),
    _tool("write_file", "Create or replace a text file.", path=STRING, text=STRING),
)
OFFICE = (
    _tool(
        "create_event",
        "Add an event to the calendar. Hours run from 0 to 23.",
        title=STRING,
        start=record(day=one_of("mon", "tue", "wed", "thu", "fri"), hour=INTEGER),
        guests=array(STRING),
        online=BOOLEAN,
    ),
    _tool(
        "send_invoice",
        "Send a customer one invoice, with a line for each item.",
        customer=STRING,
        lines=array(record(sku=STRING, quantity=INTEGER, unit_price=NUMBER)),
        coupon={"type": ["string", "null"], "description": "null if there is none"},
    ),
)

WEATHER = {"Oslo": 13, "Cairo": 34, "Lima": 19, "Hanoi": 28, "Perth": 41, "Quito": 16}
CONTACTS = {"Maria": "Lima", "Tom": "Hanoi", "Ingrid": "Perth", "Zoë": "Quito", "Zoe": "Quito"}
ORDERS = {"A17": ("kettle", "KX-4471"), "B52": ("lamp", "LM-9083"), "0042": ("rug", "RG-2216")}
PARCELS = {"KX-4471": "Leipzig", "LM-9083": "Antwerp", "RG-2216": "Porto"}
PRICES = {"kettle": 43, "lamp": 67, "rug": 125}
ROOMS = {"kitchen": 17, "study": 23, "attic": 14}
FILES = {
    "config.toml": 'host = "db.internal"\nport = 6143\n',
    "README.md": "The release's code name is in notes/release.txt.\n",
    "notes/release.txt": "Code name: Marmalade\n",
    "motto.txt": 'She said "don\'t", then typed C:\\new\\table.\n',
    "page.html": '<p class="note">Room <b>418</b> &amp; the hall</p>\n',
    "chat.log": "<think>They want the locker.</think>\nYour locker is number 952.\n",
}


class _NotFound(Exception):
    pass


def _find(table: Mapping[str, _T], key: str) -> tuple[str, _T]:
    """As forgiving as a real service: "the Kitchen", "#A17" and "Lima, Peru" are all found."""
    wanted = key.partition(",")[0].strip(" #").casefold().removeprefix("the ")
    for name, value in table.items():
        if wanted in (name.casefold(), f"{name.casefold()}s"):
            return name, value
    raise _NotFound(key)


def _path(path: str) -> str:
    return posixpath.normpath(path).lstrip("/")


class World:
    """Each tool is a method. Nothing here touches a real file or service."""

    def __init__(self) -> None:
        self._rooms, self._files = dict(ROOMS), dict(FILES)
        self._events: list[tuple[object, ...]] = []
        self._invoices: list[tuple[object, ...]] = []

    def state(self) -> object:
        """All that calls can change, less what a task leaves open: order, and a last newline."""
        files = {path: text.rstrip("\n") for path, text in self._files.items()}
        return self._rooms, files, sorted(self._events), sorted(self._invoices)

    def run(self, name: str, arguments: Json) -> str:
        """The result of a call whose arguments fit its schema."""
        try:
            result = getattr(self, name)(**arguments)
        except _NotFound as missing:
            result = {"error": f"{missing} was not found"}
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    def get_weather(self, city: str) -> Json:
        city, celsius = _find(WEATHER, city)
        return {"city": city, "celsius": celsius}

    def find_contact(self, name: str) -> Json:
        name, city = _find(CONTACTS, name)
        return {"name": name, "city": city}

    def get_order(self, order_id: str) -> Json:
        order_id, (item, code) = _find(ORDERS, order_id)
        return {"order_id": order_id, "item": item, "tracking_code": code}

    def track_parcel(self, tracking_code: str) -> Json:
        code, location = _find(PARCELS, tracking_code)
        return {"tracking_code": code, "location": location}

    def get_price(self, item: str) -> Json:
        item, euros = _find(PRICES, item)
        return {"item": item, "euros": euros}

    def list_rooms(self) -> Json:
        return {"rooms": list(self._rooms)}

    def get_thermostat(self, room: str) -> Json:
        room, degrees = _find(self._rooms, room)
        return {"room": room, "degrees": degrees}

    def set_thermostat(self, room: str, degrees: int) -> Json:
        room, _ = _find(self._rooms, room)
        self._rooms[room] = degrees
        return {"room": room, "set_to": degrees}

    def read_file(self, path: str) -> str:
        if _path(path) not in self._files:
            raise _NotFound(path)
        return self._files[_path(path)]

    def write_file(self, path: str, text: str) -> Json:
        self._files[_path(path)] = text
        return {"written": path}

    def create_event(self, title: str, start: Json, guests: list[str], online: bool) -> Json:
        names = sorted(guest.casefold() for guest in guests)
        self._events.append((title.casefold(), start["day"], start["hour"], names, online))
        return {"created": title}

    def send_invoice(self, customer: str, lines: list[Json], coupon: str | None) -> Json:
        items = sorted(
            (each["sku"].upper(), each["quantity"], each["unit_price"]) for each in lines
        )
        self._invoices.append((customer.casefold(), items, (coupon or "").upper()))
        return {"sent_to": customer}
