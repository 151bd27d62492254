"""`upsertCustomers` and the other upsert mutations."""

import pytest


def build_mutation(type_name):
    call = f"upsert{type_name}s(inputs: $inputs) {{ created updated unchanged deleted }}"
    return f"mutation($inputs: [{type_name}Upsert!]!) {{ tally: {call} }}"


def upsert(client, type_name, *inputs):
    return {name: count for name, count in client(build_mutation(type_name), inputs=inputs)["tally"].items() if count}


def get_upsert_error(client, type_name, *inputs):
    error = client.get_error(build_mutation(type_name), inputs=inputs)
    return error["code"], error["field"]


def query_nodes(org, plural, fields):
    return org.admin(f"{{ {plural} {{ nodes {{ {fields} }} }} }}")[plural]["nodes"]


def test_upserts_create_patch_and_delete_by_external_id(org):
    org.add_rep("ann")
    acme = {
        "externalId": "a",
        "name": "Acme",
        "phone": "555",
        "ownerEmail": "ANN@example.com",
        "attributes": {"x": None, "y": 1},
    }
    assert upsert(org.admin, "Customer", acme, {"externalId": "A", "name": "Other"}) == {"created": 2}
    assert upsert(org.admin, "Customer", acme) == {"unchanged": 1}
    contacts = [
        {"externalId": external_id, "name": external_id, "customerExternalId": external_id} for external_id in "aA"
    ]
    assert upsert(org.admin, "Contact", *contacts) == {"created": 2}

    changes = (
        {"externalId": "a", "phone": None},
        {"externalId": "A", "deleted": True},
        {"externalId": "z", "deleted": True},
    )
    assert upsert(org.admin, "Customer", *changes) == {"updated": 1, "deleted": 1, "unchanged": 1}
    assert query_nodes(org, "customers", "name phone version owner { id }") == [
        {"name": "Acme", "phone": None, "version": 2, "owner": {"id": "rep:ann"}}
    ]
    assert query_nodes(org, "contacts", "name") == [{"name": "a"}]


def test_each_input_sees_effects_of_earlier_inputs(org):
    inputs = {"name": "One"}, {"phone": "555"}, {"deleted": True}, {"name": "Two"}
    counts = upsert(org.admin, "Customer", *({"externalId": "a"} | fields for fields in inputs))
    assert counts == {"created": 2, "updated": 1, "deleted": 1}
    assert query_nodes(org, "customers", "name phone") == [{"name": "Two", "phone": None}]


@pytest.mark.parametrize("first_length, second_length", [(15, 18), (18, 15)])
def test_both_salesforce_id_lengths_match_one_record(org, first_length, second_length):
    admin, id = org.admin, "001x0000002xLCVAA2"
    upsert(admin, "Customer", {"externalId": id[:first_length], "name": "Acme"})
    assert upsert(admin, "Customer", {"externalId": id[:second_length], "name": "Acme"}) == {"unchanged": 1}
    assert upsert(admin, "Customer", {"externalId": id[:15] + "AAA", "name": "Not its suffix"}) == {"created": 1}
    upsert(admin, "Contact", {"externalId": "c", "name": "Ann", "customerExternalId": id[:second_length]})
    assert query_nodes(org, "contacts", "customer { externalId }") == [{"customer": {"externalId": id[:first_length]}}]


@pytest.mark.parametrize(
    "invalid_fields, expected",
    [
        ({}, ("BAD_USER_INPUT", "inputs.1.name")),
        ({"name": "B", "externalId": ""}, ("BAD_USER_INPUT", "inputs.1.externalId")),
        ({"name": "B", "ownerEmail": "nobody@example.com"}, ("NOT_FOUND", "inputs.1.ownerEmail")),
        ({"name": "B", "ownerEmail": None, "ownerId": "rep:admin"}, ("BAD_USER_INPUT", "inputs.1.ownerEmail")),
    ],
)
def test_invalid_input_is_identified_and_nothing_is_written(org, invalid_fields, expected):
    assert (
        get_upsert_error(org.admin, "Customer", {"externalId": "a", "name": "A"}, {"externalId": "b"} | invalid_fields)
        == expected
    )
    assert query_nodes(org, "customers", "id") == []


def test_only_owner_managers_and_admins_may_upsert(org):
    boss = org.add_rep("boss", "MANAGER")
    ann, bob = org.add_rep("ann", manager=boss), org.add_rep("bob")
    upsert(ann, "Customer", {"externalId": "anns", "name": "Ann's"})
    upsert(bob, "Customer", {"externalId": "bobs", "name": "Bob's"})
    upsert(org.admin, "Customer", {"externalId": "free", "name": "Nobody's", "ownerEmail": None})
    upsert(ann, "Contact", {"externalId": "c", "name": "Cy", "customerExternalId": "anns"})

    for type_name, input in [
        ("Customer", {"externalId": "anns", "ownerEmail": "bob@example.com"}),
        ("Customer", {"externalId": "anns", "deleted": True}),
        ("Customer", {"externalId": "free", "name": "Mine"}),
        ("Customer", {"externalId": "new", "name": "For Ann", "ownerEmail": "ann@example.com"}),
        ("Contact", {"externalId": "c", "customerExternalId": "bobs"}),
        ("Contact", {"externalId": "c", "deleted": True}),
    ]:
        assert get_upsert_error(bob, type_name, input) == ("FORBIDDEN", "inputs.0"), input
    assert get_upsert_error(boss, "Contact", {"externalId": "c", "customerExternalId": "bobs"}) == (
        "FORBIDDEN",
        "inputs.0",
    )
    assert upsert(bob, "Contact", {"externalId": "new", "name": "Di", "customerExternalId": "free"}) == {"created": 1}
    assert upsert(boss, "Contact", {"externalId": "c", "title": "CEO"}) == {"updated": 1}
    assert upsert(boss, "Customer", {"externalId": "anns", "deleted": True}) == {"deleted": 1}


@pytest.mark.cache_matrix
def test_round_trips_do_not_grow_with_input_count(org):
    ann = org.add_rep("ann")

    def count_round_trips(ids):
        steps = [
            ("Customer", [{"externalId": id, "name": "A", "address": {"city": "Ulm"}} for id in ids]),
            ("Contact", [{"externalId": id, "name": "B", "customerExternalId": id} for id in ids]),
            ("Contact", [{"externalId": id, "name": "C"} for id in ids]),
            ("Customer", [{"externalId": id, "deleted": True} for id in ids]),
        ]
        return [ann.explain(build_mutation(name), inputs=inputs)["roundTrips"] for name, inputs in steps]

    assert max(count_round_trips([f"{n:015}" for n in range(60)])) < 15


def test_email_equal_only_after_folding_matches_no_rep(org):
    org.add_rep("ross")
    mutation = """mutation($by: String) {
      upsertCustomers(inputs: [{externalId: "1", name: "A", ownerEmail: $by}]) { created } }"""
    assert org.admin.get_error(mutation, by="roß@example.com")["code"] == "NOT_FOUND"
    assert org.admin(mutation, by="ROSS@example.com") == {"upsertCustomers": {"created": 1}}
    assert "No rep" in org.run_cli("token", "create", "--rep", "roß@example.com", check=False).stderr


def test_every_type_is_upserted_with_references_by_any_unique_field(org):
    admin = org.admin
    assert upsert(admin, "Rep", {"externalId": "r", "name": "Ann", "email": "ann@example.com"}) == {"created": 1}
    deal = {"externalId": "d", "name": "Deal", "repExternalId": "r"}
    assert upsert(admin, "Initiative", deal) == {"created": 1}
    assert upsert(admin, "Initiative", {"externalId": "d", "stage": "WON"}) == {"updated": 1}
    assert upsert(admin, "Project", {"externalId": "p", "name": "P", "initiativeExternalId": "d"}) == {"created": 1}
    task = {"externalId": "m", "name": "M", "projectExternalId": "p", "assigneeEmail": "ann@example.com"}
    assert upsert(admin, "Milestone", task) == {"created": 1}
    assert query_nodes(org, "initiatives", "stage closeDate rep { name } collaborators { totalCount }") == [
        {"stage": "WON", "closeDate": None, "rep": {"name": "Ann"}, "collaborators": {"totalCount": 1}}
    ]


def test_upsert_does_not_disclose_invisible_records(org):
    org.admin.create("Initiative", id="initiative:secret", externalId="d")
    bob = org.add_rep("bob")
    for type_name, input, code in [
        ("Initiative", {"externalId": "d", "name": "x"}, "ALREADY_EXISTS"),
        ("Project", {"externalId": "p", "name": "x", "initiativeExternalId": "d"}, "NOT_FOUND"),
    ]:
        error = bob.get_error(build_mutation(type_name), inputs=[input])
        assert error["code"] == code and "secret" not in str(error)
    assert upsert(bob, "Initiative", {"externalId": "d", "deleted": True}) == {"unchanged": 1}


def test_rep_without_external_id_is_matched_by_email(org):
    org.admin('mutation { createRep(input: {name: "Ann", email: "ann@example.com"}) { rep { id } } }')
    rep = {"externalId": "u1", "name": "Ann Lee", "email": "ANN@example.com"}
    assert upsert(org.admin, "Rep", rep | {"deleted": True}) == {"unchanged": 1}
    assert upsert(org.admin, "Rep", rep) == {"updated": 1}
    assert query_nodes(org, "reps", "externalId name")[1:] == [{"externalId": "u1", "name": "Ann Lee"}]
    assert get_upsert_error(org.admin, "Rep", rep | {"externalId": "u2"}) == ("ALREADY_EXISTS", "inputs.0.email")
