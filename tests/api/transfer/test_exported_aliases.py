"""Exports, imports, backups and restores of an org that has aliases."""

import json

import pytest

from salesgraph.errors import BadInputError
from tests.support.aliases import (
    A,
    B,
    C,
    create_customers,
    expire_trash,
    find_keys,
    merge_records,
    resolve_id,
    undo_merge,
)
from tests.support.backups import back_up, restore_copy, restore_in_place
from tests.support.harness import Org
from tests.support.history import ERASE_MUTATION

SOURCE_A = {"id": A, "externalId": "xa", "name": "Company A"}
SOURCE_B = {"id": B, "externalId": "xb", "name": "Company B"}


@pytest.fixture
def org(org):
    """An org in which A is merged into B, and B into C."""
    create_customers(org)
    merge_records(org, A, B)
    merge_records(org, B, C)
    return org


def export_customers(org):
    lines = map(json.loads, org.export_jsonl().splitlines())
    return [line for line in lines if line["id"].startswith("customer:")]


def test_export_and_import_preserve_aliases(org):
    (line,) = export_customers(org)
    assert line["_aliases"] == [SOURCE_A, SOURCE_B]
    other_org = Org(org.server)
    other_org.import_records([line])
    assert [resolve_id(other_org, A), resolve_id(other_org, B)] == [C, C]
    assert export_customers(other_org) == [line]
    other_org.run_check()


def test_import_skips_a_source_and_redirects_its_references(org):
    result = org.import_records(
        [
            SOURCE_A,
            {"id": "contact:1", "name": "Ann", "customerId": A},
            {"id": "contact:2", "name": "Bob", "customerId": B},
        ]
    )
    assert "1 were merged into other records" in result.stderr
    assert org.admin("{ customers { nodes { id contacts { totalCount } } } }")["customers"]["nodes"] == [
        {"id": C, "contacts": {"totalCount": 2}}
    ]
    org.run_check()


def test_import_omits_the_alias_of_an_erased_source(org):
    org.admin(ERASE_MUTATION, id=A)
    org.import_records([{"id": "customer:d", "name": "D", "_aliases": [SOURCE_A]}])
    assert resolve_id(org, A) is None


@pytest.mark.parametrize(
    "sources",
    [
        {"id": "customer:e"},
        [{"id": "contact:e", "name": "E"}],
        [{"id": "customer:e"}],
        [{"id": "customer:d", "name": "The line's own id"}],
        [{"id": "customer:e", "name": "E", "externalId": "xd"}],
        [{"id": "customer:e", "name": "E", "externalId": "xc"}],
        [{"id": "customer:e", "name": "E"}, {"id": "customer:e", "name": "E"}],
    ],
)
def test_import_rejects_invalid_aliases(org, sources):
    with pytest.raises(BadInputError, match="Invalid lines: 1"):
        org.import_records([{"id": "customer:d", "name": "D", "externalId": "xd", "_aliases": sources}])


def test_restored_backup_has_the_aliases_and_can_undo_a_merge(org, tmp_path):
    restored = restore_copy(org, back_up(org, tmp_path))
    assert [resolve_id(restored, A), resolve_id(restored, B)] == [C, C]
    restored.run_check()
    undo_merge(restored, B)
    assert resolve_id(restored, A) == B


@pytest.mark.parametrize("is_expired", [False, True])
def test_restore_omits_the_aliases_of_an_erased_target(org, tmp_path, is_expired):
    if is_expired:
        expire_trash(org)
    path = back_up(org, tmp_path)
    org.admin(ERASE_MUTATION, id=C)
    restore_in_place(org, path)
    assert find_keys(org) == []


def test_restore_omits_an_alias_whose_target_was_erased_after_an_undo(org, tmp_path):
    path = back_up(org, tmp_path)
    undo_merge(org, A)
    org.admin(ERASE_MUTATION, id=B)
    restore_in_place(org, path)
    assert [resolve_id(org, A), resolve_id(org, B), resolve_id(org, C)] == [None, None, C]
    assert find_keys(org) == []
