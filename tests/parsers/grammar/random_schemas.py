"""A random value together with a schema that it fits, by construction."""

import copy

TEXTS = [
    *("", "a", "one two", "one\ntwo", "\n", " padded ", 'say "hi"', "C:\\tmp\\new", "\ttab\r\n"),
    *("if a < b:\n  pass", "<p>x</p>", "Åsa 🦦 天气", "{not: json}", "a｜b", "\x01", "x" * 70),
]
PATTERNS = {
    r"\S": ["if a < b:\n  pass", '"'],
    r"^\p{L}+$": ["Åsa"],
    r"^https?://": ['https://a.b/"c"\n', "http://"],
    r"\.py$": ["a\nb.py"],
    r"^[\w-.]+$": ["a-b.c_9"],
    r"^[A-F][0-9]{1,3}(-[a-z]+)*$": ["B2", "F123-ab-c"],
    r"^(?!x)[a-z]+$": ["abc"],
    r"^(yes|no)$|^maybe": ["no", "maybe\nnot"],
    r"^a[^b]*$": ['a"\\\n'],
    r"^[ -~]{2,20}$": ['a"\\'],
    r"^(\w{1,20} ?){1,20}$": ["some words here"],
    r"^(?i)abc$": ["ABC"],
    r"^a\sb?$": ["a\n", "a b"],
    r"^(a)\1$": ["aa"],
    r"^\u0041\x42?c{,2}$": ["A", "ABcc"],
    r"^\$\d+(\.\d\d)?$": ["$19.99"],
}
FORMATS = {
    "date": "2024-02-29",
    "date-time": "2024-03-01T00:59:60.5+01:00",
    "duration": "-P1DT0.5S",
    "uuid": "123e4567-E89B-12d3-a456-426614174000",
    "uri": "mailto:åsa@example.org",
    "ipv4": "10.0.0.255",
    "path": "/a b",
}
KEYS = ["a", "ab", "abc", "name", "note", "n", "type", "Path", "x-y", "größe", "two words", "$id"]


class Draw:
    def __init__(self, chance):
        self.chance, self.definitions = chance, {}

    def arguments(self):
        """The schema and the value of a whole call."""
        schema, value = self.object(3)
        return copy.deepcopy(schema | {"$defs": self.definitions}), value

    def some(self, **keywords):
        return {key: value for key, value in keywords.items() if self.chance.random() < 0.5}

    def value(self, depth):
        simple = [self.string, self.string, self.integer, self.number, self.constant]
        nested = [self.array, self.object, self.wrapped, self.wrapped] if depth else []
        return self.chance.choice(simple + nested)(depth - 1)

    def string(self, _):
        pick, schema = self.chance.choice, {"type": "string"}
        value = pick(TEXTS)
        match pick(range(4)):
            case 0:
                schema["pattern"] = pattern = pick([*PATTERNS])
                value = pick(PATTERNS[pattern])
            case 1:
                schema["format"], value = pick([*FORMATS.items()])
        size = len(value)
        lengths = self.some(
            minLength=pick([min(1, size), size]), maxLength=size + pick([0, 3, 5000])
        )
        return schema | lengths, value

    def bounds(self, value):
        def gap():
            return self.chance.choice([0, 1, 9, 87, 1234, 2**64])

        low = self.chance.choice([{"minimum": value - gap()}, {"exclusiveMinimum": value - 0.5}])
        high = self.chance.choice([{"maximum": value + gap()}, {"exclusiveMaximum": value + 1}])
        return self.some(**low, **high)

    def integer(self, _):
        value = self.chance.choice([0, 1, -1, 10, 99, -100, self.chance.randint(-9999, 9999)])
        return {"type": "integer"} | self.bounds(value) | self.some(multipleOf=1), value

    def number(self, _):
        value = self.chance.choice([19.99, -0.25, 0.07, 3, 0, -12.5, 1e-07, -2.5e-09, 1e22])
        cents = self.some(multipleOf=0.01) if not 0 < abs(value) < 0.01 else {}
        return {"type": "number"} | cents | (self.bounds(value) if value < 1e9 else {}), value

    def constant(self, _):
        value = self.chance.choice([True, False, None, 7, 'a "b"\n', "Tromsø", [1, {"k": "v"}]])
        kind = {bool: "boolean", int: "integer", str: "string", list: "array"}.get(
            type(value), "null"
        )
        return self.chance.choice([{"type": kind}, {"const": value}, {"enum": ["z", value]}]), value

    def array(self, depth):
        drawn = [self.value(depth) for _ in range(self.chance.randrange(4))]
        schemas, value = [each[0] for each in drawn], [each[1] for each in drawn]
        forms = [{}, {"items": {"anyOf": schemas}}, {"prefixItems": schemas, "items": False}]
        size = len(value)
        counts = self.some(minItems=size, maxItems=size + self.chance.choice([0, 2, 99]))
        return {"type": "array"} | self.chance.choice(forms if drawn else [{}]) | counts, value

    def object(self, depth):
        chance = self.chance
        drawn = {key: self.value(depth) for key in chance.sample(KEYS, chance.randrange(9))}
        extra = [key for key in drawn if chance.random() < 0.15]
        present = [key for key in drawn if key not in extra and chance.random() < 0.8]
        required = [key for key in present if chance.random() < 0.4][:5]
        properties = {key: schema for key, (schema, _) in drawn.items() if key not in extra}
        chance.shuffle(present)
        value = {key: drawn[key][1] for key in present} | dict.fromkeys(extra, "more")
        other = chance.choice([True, {"type": "string"}]) if extra else False
        schema = {"type": "object", "properties": properties, "required": required}
        schema |= {"additionalProperties": other} if extra else {}
        return schema | self.some(additionalProperties=other, minProperties=len(value)), value

    def wrapped(self, depth):
        schema, value = self.value(depth)
        name = f"d{len(self.definitions)}"
        self.definitions[name], reference = schema, {"$ref": f"#/$defs/{name}"}
        tree = {"$ref": f"#/$defs/{name}s"}
        self.definitions[f"{name}s"] = {"anyOf": [reference, {"type": "array", "items": tree}]}
        return self.chance.choice(
            [
                (reference | {"description": "It."}, value),
                ({"anyOf": [{"type": "null"}, reference]}, value),
                ({"oneOf": [schema, False]}, value),
                ({"allOf": [reference, {"not": {"const": "no such value"}}]}, value),
                (schema | {"anyOf": [{"title": "Any"}, {"type": "null"}]}, value),
                (tree, [[value], []]),
            ]
        )
