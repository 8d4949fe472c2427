"""Names on the wire are fixed, whatever the classes and their fields are called in Python.

A record that is renamed keeps its `tag`, and a field its `name`. To list new ones:

    python -m tests.engine.test_wire
"""

import json
from pathlib import Path

import msgspec
import msgspec.inspect as types

import unpooled as up
from unpooled.engine.encoding import tag_of
from unpooled.engine.sums import Sums
from unpooled.queries.scope import Scope
from unpooled.results.models import Saved
from unpooled.transports.messages import Reply, Request

NAMES = Path(__file__).parents[1] / "stored" / "wire.json"


def records():
    """Each record that may be sent or stored, with its fields and whether they are required."""
    found, pending = {}, [types.type_info(each) for each in (Request, Reply, Saved)]
    while pending:
        part = pending.pop()
        if isinstance(part, types.StructType):
            if (tag := tag_of(getattr(part.cls, "__origin__", part.cls))) not in found:
                found[tag] = {field.encode_name: field.required for field in part.fields}
                pending += [field.type for field in part.fields]
        elif isinstance(part, tuple):
            pending += part
        elif isinstance(part, types.Type):
            pending += msgspec.structs.astuple(part)
    return found


def answers():
    """An answer's fields go by their places."""
    return {
        tag_of(kind): [field.required for field in msgspec.structs.fields(kind)]
        for kind in Sums.__subclasses__()
    }


def test_no_record_loses_a_name_or_gains_a_required_field():
    now = records()
    for tag, fields in json.loads(NAMES.read_text())["records"].items():
        assert fields.keys() <= now[tag].keys(), tag
        assert all(fields.get(name) for name, required in now[tag].items() if required), tag


def test_an_answer_gains_only_optional_fields_at_its_end():
    now = answers()
    for tag, fields in json.loads(NAMES.read_text())["answers"].items():
        assert len(now[tag]) >= len(fields) and not any(now[tag][len(fields) :]), tag


def test_a_rename_or_a_new_optional_field_leaves_a_scope_its_digest(patients):
    class Renamed(Scope, frozen=True, tag="Scope"):
        newer: int = 0

    scope = up.glm(up.Federation.from_frame(patients, "site"), "gaussian ~ age")._run.traffic.scope
    fields = msgspec.structs.astuple(scope)
    assert Renamed(*fields).digest == scope.digest != Renamed(*fields, 1).digest


if __name__ == "__main__":
    parts = {"records": records(), "answers": answers()}
    lines = (
        ",\n".join(f'"{tag}": {json.dumps(each[tag])}' for tag in sorted(each)) for each in parts.values()
    )
    NAMES.write_text('{{"records": {{\n{}\n}}, "answers": {{\n{}\n}}}}\n'.format(*lines))
