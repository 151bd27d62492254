"""`duplicates` and `duplicateGroups`."""

import random
from itertools import count

import pytest

from salesgraph.resolvers import duplicates
from tests.support.harness import Org
from tests.support.websocket_client import Socket

GROUPS_QUERY = """query($type: RecordType!, $first: Int, $after: String) {
  duplicateGroups(type: $type, first: $first, after: $after) {
    totalCount pageInfo { hasNextPage endCursor } nodes { reasons recordCount records { id } }
  }
}"""
# For each field, its reason and the spellings of a number. Values match if their numbers are equal.
PHONE_SPELLINGS = "PHONE", ["(555) 010-{}", "555.010.{}", "Tel. ５５５ 010 {}"]
SPELLINGS = {
    "Customer": {
        "website": ("DOMAIN", ["a{}.com", "HTTPS://www.A{}.com:443/ü", "http://a{}.com/about"]),
        "phone": PHONE_SPELLINGS,
        "name": ("NAME", ["Grosse {}", "GRÖSSE-{}, Inc.", "Große {} GmbH & Co. KG"]),
    },
    "Contact": {
        "email": ("EMAIL", ["a{}@b.com", "A{}@B.COM", "Zoë <a{}@b.com>"]),
        "phone": PHONE_SPELLINGS,
        "name": ("NAME", ["Zoe O'Neil {}", "ZOË ONEIL {}", "Zoe O’Neil {}"]),
    },
}


def load_groups(client, type_name="CONTACT", first=100, after=None):
    """Return the ids and reasons of the groups of all pages."""
    groups = []
    while True:
        page = client(GROUPS_QUERY, type=type_name, first=first, after=after)["duplicateGroups"]
        for node in page["nodes"]:
            assert node["recordCount"] == len(node["records"])
            groups.append(([record["id"] for record in node["records"]], node["reasons"]))
        if not page["pageInfo"]["hasNextPage"]:
            return groups
        after = page["pageInfo"]["endCursor"]


def import_contacts(org, phones):
    org.import_records({"id": f"contact:{index}", "name": "A", "phone": phone} for index, phone in enumerate(phones))


def generate_record(generator, type_name, number_count):
    """Return the fields of a record, and its key for each reason."""
    fields, keys = {}, {}
    for field, (reason, spellings) in SPELLINGS[type_name].items():
        if generator.random() < 0.15:
            fields[field], keys[reason] = generator.choice(["-", "?" if field == "name" else None]), None
        else:
            keys[reason] = generator.randrange(1, number_count)
            fields[field] = generator.choice(spellings).format(keys[reason])
    if type_name == "Contact":
        fields["customerId"] = generator.choice(["customer:a", "customer:b", None])
        keys["NAME"] = keys["NAME"] and fields["customerId"] and (keys["NAME"], fields["customerId"])
    return fields, keys


def compute_expected_matches(keys_by_id):
    return {
        record_id: {
            other_id: reasons
            for other_id, other_keys in keys_by_id.items()
            if other_id != record_id
            if (reasons := [reason for reason, key in keys.items() if key and key == other_keys[reason]])
        }
        for record_id, keys in keys_by_id.items()
    }


def compute_expected_groups(matches):
    groups, visited_ids = [], set()
    for record_id in matches:
        if matches[record_id] and record_id not in visited_ids:
            component = [record_id]
            for member_id in component:
                component += [other_id for other_id in matches[member_id] if other_id not in component]
            visited_ids.update(component)
            found = {reason for member_id in component for reasons in matches[member_id].values() for reason in reasons}
            reasons = [reason for reason in ("EMAIL", "DOMAIN", "PHONE", "NAME") if reason in found]
            groups.append(([other_id for other_id in matches if other_id in component], reasons))
    return groups


@pytest.mark.cache_matrix
@pytest.mark.parametrize("type_name", SPELLINGS)
@pytest.mark.parametrize(("record_count", "number_count"), [(30, 40), (300, 700)])
def test_results_equal_the_reference_between_writes(org, type_name, record_count, number_count):
    generator = random.Random(record_count)
    prefix = type_name.lower()
    new_ids = (f"{prefix}:{number}" for number in count())
    records = [{"id": f"customer:{name}", "name": name} for name in "ab" if type_name == "Contact"]
    keys_by_id = {}
    for _, record_id in zip(range(record_count), new_ids):
        fields, keys_by_id[record_id] = generate_record(generator, type_name, number_count)
        records.append({"id": record_id} | fields)
    org.import_records(records)
    query = f"""{{ list: {prefix}s(first: 1000) {{ nodes {{
      id all: duplicates {{ reasons node {{ id }} }} oldest: duplicates(first: 1) {{ reasons node {{ id }} }}
    }} }} }}"""
    for _ in range(3):
        matches = compute_expected_matches(keys_by_id)
        expected_groups = compute_expected_groups(matches)
        assert expected_groups
        assert load_groups(org.admin, type_name.upper(), first=record_count // 15) == expected_groups
        nodes = org.admin(query)["list"]["nodes"]
        assert len(nodes) == len(matches)
        for node in nodes:
            assert [(match["node"]["id"], match["reasons"]) for match in node["all"]] == [*matches[node["id"]].items()]
            assert node["oldest"] == node["all"][:1]
        for _ in range(3):
            updated_id, deleted_id = generator.sample(list(keys_by_id), 2)
            fields, keys_by_id[updated_id] = generate_record(generator, type_name, number_count)
            org.admin.update(updated_id, **fields)
            org.admin.delete(deleted_id)
            del keys_by_id[deleted_id]
            fields, keys = generate_record(generator, type_name, number_count)
            keys_by_id[org.admin.create(type_name, id=next(new_ids), **fields)] = keys


def test_no_records_and_no_duplicates(org):
    assert load_groups(org.admin) == []
    data = org.admin('mutation { createContact(input: { name: "A" }) { contact { duplicates { reasons } } } }')
    assert data["createContact"]["contact"]["duplicates"] == []
    assert org.admin(GROUPS_QUERY, type="CONTACT")["duplicateGroups"]["totalCount"] == 0


def test_a_long_chain_is_one_group(org):
    numbers = random.Random(1).sample(range(2, 402), 400)
    org.import_records(
        {"id": f"contact:{number}", "name": "A", "email": f"{number // 2}@b.com", "phone": str((number + 1) // 2)}
        for number in numbers
    )
    assert load_groups(org.admin) == [([f"contact:{number}" for number in numbers], ["EMAIL", "PHONE"])]


def test_a_cursor_outlives_its_group(org):
    import_contacts(org, "112233")
    page = org.admin(GROUPS_QUERY, type="CONTACT", first=1)["duplicateGroups"]
    assert page["totalCount"] == 3
    org.admin.delete("contact:0")
    groups = load_groups(org.admin, after=page["pageInfo"]["endCursor"])
    assert [ids for ids, _ in groups] == [["contact:2", "contact:3"], ["contact:4", "contact:5"]]


def test_invalid_arguments_are_rejected(org):
    import_contacts(org, "11")
    error = org.admin.get_error(GROUPS_QUERY, type="INITIATIVE")
    assert (error["code"], error["message"]) == (
        "BAD_USER_INPUT",
        "type: Expected CUSTOMER or CONTACT, got INITIATIVE.",
    )
    contact_cursor = org.admin(GROUPS_QUERY, type="CONTACT")["duplicateGroups"]["pageInfo"]["endCursor"]
    for arguments in {"after": contact_cursor}, {"after": "x"}, {"first": -1}:
        assert org.admin.get_error(GROUPS_QUERY, type="CUSTOMER", **arguments)["code"] == "BAD_USER_INPUT"


def test_large_groups_respect_max_records(serve):
    org = Org(serve(max_records=400))
    import_contacts(org, "1" * 150 + "2" * 150 + "3" * 150)
    assert [len(ids) for ids, _ in load_groups(org.admin)] == [150] * 3
    data = org.admin('{ contact(id: "contact:0") { duplicates { node { id } } } }')
    assert len(data["contact"]["duplicates"]) == 149
    query = "query($first: Int) { contacts(first: 50) { nodes { duplicates(first: $first) { node { id } } } } }"
    assert "Pass `first` to `duplicates`" in org.admin.get_error(query)["message"]
    assert [len(node["duplicates"]) for node in org.admin(query, first=2)["contacts"]["nodes"]] == [2] * 50
    data = org.admin("{ duplicateGroups(type: CONTACT) { nodes { recordCount records(first: 1) { id } } } }")
    assert data["duplicateGroups"]["nodes"] == [{"recordCount": 150, "records": [{"id": "contact:0"}]}]


def test_a_page_of_records_is_one_batch(org, monkeypatch):
    import_contacts(org, [str(1 + index // 2) for index in range(100)])
    batch_sizes = []
    find_matches = duplicates.find_matches

    def record_batch_size(usage, table, record_ids, limit):
        batch_sizes.append(len(record_ids))
        return find_matches(usage, table, record_ids, limit)

    monkeypatch.setattr(duplicates, "find_matches", record_batch_size)
    org.admin("{ contacts(first: 100) { nodes { duplicates { node { name } } } } }")
    assert batch_sizes == [100]


def test_live_queries_and_cached_responses_follow_writes_to_other_records(org):
    import_contacts(org, "12")
    rep = org.add_rep("ann")
    selection = '{ duplicateGroups(type: CONTACT) { totalCount } contact(id: "contact:0") { duplicates { reasons } } }'
    with Socket.from_client(rep) as socket:
        socket.subscribe(f"subscription {{ live {selection} }}")
        for phone, matches in ("2", []), ("1", [{"reasons": ["PHONE"]}]), ("3", []):
            org.admin.update("contact:1", phone=phone)
            expected = {"duplicateGroups": {"totalCount": len(matches)}, "contact": {"duplicates": matches}}
            assert socket.receive_data()["live"] == expected
            assert [rep(selection), rep(selection)] == [expected] * 2
