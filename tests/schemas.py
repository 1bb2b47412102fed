"""Twenty JSON schemas that use the keywords which clients send."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def items(schema, least=1, most=3):
    return {"type": "array", "items": schema, "minItems": least, "maxItems": most}


TEXT, FLAG = {"type": "string", "maxLength": 12}, {"type": "boolean"}
COUNT = {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = [
    record(name=TEXT, age=COUNT),
    record(colour={"enum": ["red", "green", "grün", 3, None]}),
    record(version={"const": "1.0"}, is_stable=FLAG),
    record(share={"type": "number", "minimum": 0, "exclusiveMaximum": 1, "multipleOf": 0.25}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    record(id={"type": "string", "format": "uuid"}),
    record(tags=items(TEXT, 2)),
    record(owner=record(name=TEXT, address=record(city=TEXT, floor=COUNT))),
    record(note={"type": ["string", "null"], "minLength": 2, "maxLength": 5}),
    record(value={"anyOf": [COUNT, FLAG, record(text=TEXT)]}),
    {"oneOf": [record(kind={"const": "cat"}, lives=COUNT), record(kind={"const": "dog"}, name=TEXT)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 99, "multipleOf": 7}]},
    record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x=COUNT)}},
    record(is_leaf=FLAG, children=items({"$ref": "#"}, 0, 1)),
    {"type": "array", "prefixItems": [TEXT, COUNT, FLAG], "items": False, "minItems": 3},
    record(title=TEXT, year=COUNT, is_read=FLAG) | {"required": ["year"]},
    items(record(step=COUNT, action={"enum": ["read", "write"]})),
    record(**{'a "quoted" key': FLAG, "名前": TEXT}),
    items(items(COUNT, 2, 2), 2, 2),
]
