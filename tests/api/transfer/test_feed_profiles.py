"""`feed --profile` and `feed --id-prefix`."""

import json

import pytest

from salesgraph.errors import BadInputError

NIGHTLY_PROFILE = """
id-prefix = "crm:"
date-order = "dmy"

[customers]
map = ["Firma=name"]

[initiatives.map]
Produkt = ["name", "attributes.product:text"]
Phase = "stage"

[initiatives.value]
stage = { Offen = "QUALIFIED", Fertig = "WON" }
repName = { "" = "admin" }
tags = { alt = "old" }
"""
DEALS = "Id,Produkt,Titel,Phase,Account Id,startDate\n1,Saw,Big saw,Offen,7,1/2/2026\n2,Belt,Big belt,Fertig,7,\n"
SHORT_ID, LONG_ID = "001A0000006Vm9r", "001A0000006Vm9rIAC"


@pytest.fixture
def write_profile(tmp_path):
    def write(text):
        path = tmp_path / "nightly.toml"
        path.write_text(text)
        return "--profile", path

    return write


def test_one_profile_serves_several_types(feed, write_profile):
    profile = write_profile(NIGHTLY_PROFILE)
    assert feed("customers", "Id,Firma\n7,Alder\n", *profile) == {"created": 1}
    assert feed("initiatives", DEALS, *profile) == {"created": 2}
    assert feed.query_records("initiatives")[0] == {
        "externalId": "crm:1",
        "name": "Saw",
        "stage": "QUALIFIED",
        "startDate": "2026-02-01",
        "attributes": {"product": "Saw"},
        "rep": {"name": "Admin"},
        "customer": {"name": "Alder"},
    }


def test_command_line_overrides_and_merges_with_profile(feed, write_profile):
    feed("customers", "Id,Name\n7,Alder\n")
    options = ["--map", "Titel=name", "--value", "stage:OFFEN=PROPOSAL", "--date-order", "mdy", "--id-prefix", ""]
    assert feed("initiatives", DEALS, *write_profile(NIGHTLY_PROFILE), *options) == {"created": 2}
    assert [
        (deal["externalId"], deal["name"], deal["stage"], deal.get("startDate"), deal["attributes"])
        for deal in feed.query_records("initiatives")
    ] == [
        ("1", "Big saw", "PROPOSAL", "2026-01-02", {"product": "Saw"}),
        ("2", "Big belt", "WON", None, {"product": "Belt"}),
    ]


def test_profile_flags_can_be_negated(feed, write_profile):
    profile = write_profile('json = true\ndry-run = true\noverwrite = true\norg = "another"')
    assert json.loads(feed.run("customers", "Name\nAlder\n", *profile).stdout)["created"] == 1
    assert feed.query_records("customers") == []
    assert "1 created" in feed.run("customers", "Name\nAlder\n", *profile, "--no-dry-run", "--no-json").stdout
    assert feed.query_records("customers", "name") == ["Alder"]


def test_profile_synonyms_are_optional_and_take_precedence(feed, write_profile):
    profile = write_profile(
        '[initiatives.headers]\nname = ["{Projekt|Produkt}"]\ndueDate = ["Close Date", "Frist"]\n'
        '[synonyms.Stage]\nLOST = ["Prospecting"]'
    )
    content = "Produkt,Owner,Stage,Close Date\nSaw,admin,Prospecting,2026-03-01\n"
    assert feed("initiatives", content, *profile) == {"created": 1}
    assert feed.query_records("initiatives") == [
        {"name": "Saw", "stage": "LOST", "dueDate": "2026-03-01", "rep": {"name": "Admin"}}
    ]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("id_prefix = 'a'", "id_prefix: Unknown key. Did you mean id-prefix?"),
        ("[customer]\nsheet = 'a'", "customer: Unknown key. Did you mean customers?"),
        ("[reps]\nprofile = 'a'", "reps.profile: Unknown key."),
        ("date-order = 'dym'", "date-order: Input should be 'dmy', 'mdy' or 'ymd', not 'dym'."),
        ("overwrite = 'false'", "overwrite: Input should be a valid boolean"),
        ("[customers.map]\nName = 1", "customers.map.Name: Input should be a valid string"),
        ("map = ['Name']", "map takes COLUMN=FIELD"),
        ("[map]\nName = 'nome'", "map.Name: there is no field 'nome'"),
        ("[map]\nFirma = 'name'", "map.Firma: there is no column 'Firma'"),
        ("[value]\nname = 'a'", "value.name: Input should be a table"),
        ("[value.stage]\na = 'WON'", "value.stage: there is no field"),
        ("[headers]\nnome = ['a']", "headers.nome: Unknown key."),
        ("[synonyms.Stage]\nWINNER = ['a']", "synonyms.Stage.WINNER: Unknown key."),
        ("\nsheet = ", "Cannot read the profile as TOML"),
    ],
)
def test_invalid_profile_gives_one_message_that_names_the_key(feed, write_profile, text, expected):
    with pytest.raises(BadInputError) as error:
        feed.run("customers", "Name\nAlder\n", *write_profile(text))
    assert f"nightly.toml: {expected}" in str(error.value) and "\n" not in str(error.value)
    assert feed.query_records("customers") == []


def test_prefixes_separate_two_systems_and_their_references(feed):
    for prefix in "a:", "b:":
        assert feed("customers", f"Id,Name\n1,Of {prefix}\n", "--id-prefix", prefix) == {"created": 1}
        contacts = "Id,Name,AccountId\n1,Ann,1;2\n2,Bo,000000000000000AAA\n"
        assert feed("contacts", contacts, "--id-prefix", prefix) == {"created": 2}
    assert feed("contacts", "Id,IsDeleted\n2,true\n", "--id-prefix", "a:") == {"deleted": 1}
    assert feed.query_records("contacts") == [
        {"externalId": "a:1", "name": "Ann", "customer": {"externalId": "a:1"}},
        {"externalId": "b:1", "name": "Ann", "customer": {"externalId": "b:1"}},
        {"externalId": "b:2", "name": "Bo"},
    ]


@pytest.mark.parametrize("prefix, stored_id", [("sf:", f"sf:{LONG_ID}"), ("sf", f"sf{SHORT_ID}")])
def test_prefixed_salesforce_id_matches_in_both_forms_also_after_erase(feed, prefix, stored_id):
    option = "--id-prefix", prefix
    assert feed("customers", f"Id,Name\n{LONG_ID},Alder\n", *option) == {"created": 1}
    assert feed("customers", f"Id,Name\n{SHORT_ID},Alder\n", *option) == {"unchanged": 1}
    assert feed("contacts", f"Name,AccountId\nAnn,{SHORT_ID}\n", *option) == {"created": 1}
    assert feed.query_records("contacts", "customer") == [{"externalId": stored_id}]
    (customer,) = feed.org.admin("{ customers { nodes { id } } }")["customers"]["nodes"]
    feed.org.admin("mutation($id: ID!) { erase(id: $id, cascade: true) { deletedIds } }", id=customer["id"])
    for external_id in SHORT_ID, LONG_ID:
        assert "was erased" in feed("customers", f"Id,Name\n{external_id},Alder\n", *option)[2]
    assert feed("customers", f"Id,Name\n{SHORT_ID},Alder\n", "--id-prefix", "other:") == {"created": 1}


def test_exported_sheet_is_not_prefixed_again(feed):
    content = "salesgraphId,externalId,name\ncustomer:1,crm:1,Alder\n"
    assert feed("customers", content, "--id-prefix", "crm:") == {"created": 1}
    assert "--id-prefix is not applied" in feed.stderr
    assert feed.query_records("customers", "externalId") == ["crm:1"]


@pytest.mark.parametrize("prefix", ["customer:", " a", "a\n"])
def test_invalid_prefix_is_refused(feed, prefix):
    with pytest.raises(BadInputError, match=r"^id-prefix '"):
        feed.run("customers", "Id,Name\n1,Alder\n", "--id-prefix", prefix)
