import json
from collections import Counter

from salesgraph.demo import generate_demo_lines
from salesgraph.storage.model.records import Stage


def test_demo_is_json_serializable_and_deterministic():
    assert json.loads(json.dumps(list(generate_demo_lines()))) == list(generate_demo_lines())


def test_every_reference_is_to_an_earlier_line():
    seen_ids = set()
    for line in generate_demo_lines():
        references = {value for name, value in line.items() if name.endswith("Id") and name != "externalId"}
        assert references <= seen_ids
        assert line["id"] not in seen_ids
        seen_ids.add(line["id"])


def test_demo_covers_every_type_and_stage():
    lines = {line["id"]: line for line in generate_demo_lines()}
    counts = Counter(record_id.partition(":")[0] for record_id in lines)
    assert (len(counts), counts["customer"], counts["initiative"]) == (15, 25, 60)
    assert {line["stage"] for line in lines.values() if "stage" in line} == set(Stage)
    assert lines["rep:1"]["role"] == "ADMIN"
    assert len({line["email"] for line in lines.values() if "role" in line}) == counts["rep"]
