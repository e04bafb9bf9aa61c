"""Small tool tasks, and the tools that they run on. `benchmarks.tool_loops` gives them to a model.

A task is scored by its result alone: what the answer says, and what the tools were made to do.
The values are made up, so a model can learn them only from the tools.
"""

import re
from dataclasses import dataclass

WEATHER = {"oslo": -7, "cairo": 34, "lima": 19, "hanoi": 28}
CITIES = {"maria": "Lima", "tom": "Hanoi"}
ORDERS = {"A17": ("kettle", "KX-4471"), "B52": ("lamp", "LM-9083")}
PRICES = {"kettle": 43, "lamp": 67}
PARCELS = {"KX-4471": "Leipzig", "LM-9083": "Antwerp"}
FILES = {
    "config.toml": 'host = "db.internal"\nport = 6143\n',
    "README.md": "The release's code name is in notes/release.txt.\n",
    "notes/release.txt": "Code name: Marmalade\n",
}


def tool(name, description, /, **parameters):
    """Each parameter is required, and is given as its type and its description."""
    properties = {
        key: {"type": kind, "description": about} for key, (kind, about) in parameters.items()
    }
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


TRAVEL = (
    tool("get_weather", "Get the current temperature in a city.", city=("string", "The city")),
    tool("find_contact", "Look up the city where a contact lives.", name=("string", "First name")),
)
SHOP = (
    tool("get_order", "Get an order's item and tracking code.", order_id=("string", "The order")),
    tool("track_parcel", "Find where a parcel is now.", code=("string", "The tracking code")),
    tool("get_price", "Get the price of an item in euros.", item=("string", "The item's name")),
)
PROJECT = (
    tool("read_file", "Read a text file.", path=("string", "The file's path")),
    tool(
        "write_file",
        "Write a text file.",
        path=("string", "The file's path"),
        text=("string", "What to write"),
    ),
)
HOME = (
    tool("get_thermostat", "Get a room's set temperature.", room=("string", "The room")),
    tool(
        "set_thermostat",
        "Set a room's temperature.",
        room=("string", "The room"),
        degrees=("integer", "Degrees Celsius"),
    ),
)


class World:
    """The tools, as methods. `changes` holds each file or room that a call has changed."""

    def __init__(self):
        self.changes = {}

    def run(self, name, arguments):
        try:
            return getattr(self, name)(**arguments)
        except KeyError as missing:
            return {"error": f"{missing} was not found"}

    def get_weather(self, city):
        return {"city": city, "celsius": WEATHER[city.partition(",")[0].lower()]}

    def find_contact(self, name):
        return {"name": name, "city": CITIES[name.lower()]}

    def get_order(self, order_id):
        item, code = ORDERS[order_id]
        return {"item": item, "tracking_code": code}

    def track_parcel(self, code):
        return {"location": PARCELS[code]}

    def get_price(self, item):
        return {"item": item, "euros": PRICES[item.lower()]}

    def read_file(self, path):
        return (FILES | self.changes)[path]

    def write_file(self, path, text):
        self.changes[path] = text.strip()
        return {"written": path}

    def get_thermostat(self, room):
        return {
            "room": room,
            "degrees": ({"kitchen": 17, "study": 23} | self.changes)[room.lower()],
        }

    def set_thermostat(self, room, degrees):
        self.changes[room.lower()] = degrees
        return {"room": room, "degrees": degrees}


@dataclass(frozen=True)
class Task:
    name: str
    tools: tuple
    question: str
    says: tuple = ()  # the words that the answer has to hold
    changes: tuple = ()  # every change that has to be made, as pairs

    def is_done(self, answer, world):
        said = all(re.search(rf"(?<!\w){word}(?!\w)", answer, re.IGNORECASE) for word in self.says)
        return said and world.changes == dict(self.changes)


TASKS = (
    Task("one call", TRAVEL, "How warm is it in Cairo right now?", ("34",)),
    Task("two calls", TRAVEL, "Give me the temperatures in Oslo and in Hanoi.", ("-7", "28")),
    Task("contact", TRAVEL, "Which city does Tom live in?", ("Hanoi",)),
    Task("contact, weather", TRAVEL, "What is the temperature where Maria lives?", ("19",)),
    Task("no call", TRAVEL, "What is the capital of Japan?", ("Tokyo",)),
    Task("order", SHOP, "What is the tracking code of order B52?", ("LM-9083",)),
    Task("order, parcel", SHOP, "Where is the parcel of order A17 now?", ("Leipzig",)),
    Task("price, product", SHOP, "Look up the price of the lamp. What do three cost?", ("201",)),
    Task("prices, sum", SHOP, "What do a kettle and a lamp cost together?", ("110",)),
    Task("read", PROJECT, "Which port is set in config.toml?", ("6143",)),
    Task(
        "read, read", PROJECT, "Find the release's code name. Start at README.md.", ("Marmalade",)
    ),
    Task("write", PROJECT, "Write the word done to status.txt.", (), (("status.txt", "done"),)),
    Task("get", HOME, "What is the thermostat in the study set to?", ("23",)),
    Task("set", HOME, "Set the kitchen to 21 degrees.", (), (("kitchen", 21),)),
    Task(
        "set, set",
        HOME,
        "Set the kitchen to 20 degrees and the study to 18.",
        changes=(("kitchen", 20), ("study", 18)),
    ),
    Task(
        "get, set",
        HOME,
        "Check the kitchen's thermostat, then raise it by 2 degrees.",
        changes=(("kitchen", 19),),
    ),
)
