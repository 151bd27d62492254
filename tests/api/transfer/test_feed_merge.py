"""A feed keeps people's edits, and reports a field that both sides changed as a conflict."""

import json

import pytest

from tests.support.aliases import expire_trash
from tests.support.backups import back_up, restore_copy
from tests.support.crm_exports import encode_csv
from tests.support.exporter import Exporter
from tests.support.feed_runner import Feeder
from tests.support.harness import Org
from tests.support.history import RESTORE_MUTATION, get_history

DEAL = {"externalId": "d1", "name": "Roof", "repId": "rep:admin", "stage": "QUALIFIED"}


def feed_deal(feed, *options, **cells):
    row = DEAL | {name.replace("__", "."): cell for name, cell in cells.items()}
    return feed("initiatives", encode_csv([list(row), list(row.values())]), *options)


def create_deal(feed, **cells):
    assert feed_deal(feed, **cells) == {"created": 1}
    return feed.org.admin("{ initiatives { nodes { id } } }")["initiatives"]["nodes"][0]["id"]


def list_conflicts(report):
    return [(item["field"], item["storedValue"], item["fileValue"]) for item in report["conflicts"]]


def edit_sheet(rows, without=None, **cells):
    row = rows[0] | cells
    row.pop(without, None)
    return encode_csv([list(row), list(row.values())])


def test_same_file_keeps_a_deal_that_was_won(org, feed):
    deal_id = create_deal(feed, value="", closeDate="2026-05-01")
    org.admin.update(deal_id, stage="WON", value={"amount": "9000"})
    expected = feed.query_records("initiatives")
    assert feed_deal(feed, value="", closeDate="2026-05-01") == {"unchanged": 1}
    assert feed_deal(feed, value="", closeDate="2026-05-01", name="Roof 2") == {"updated": 1}
    assert feed_deal(feed, value="", closeDate="2026-05-01", name="Roof") == {"updated": 1}
    assert feed.query_records("initiatives") == expected
    assert feed_deal(feed, "--overwrite", value="") == {"updated": 1}
    (deal,) = feed.query_records("initiatives")
    assert (deal["stage"], deal.get("value"), deal.get("closeDate")) == ("QUALIFIED", None, None)


def test_same_file_does_not_return_deals_to_a_rep_who_left(org, feed):
    org.add_rep("ann")
    deal_id = create_deal(feed, repId="rep:ann")
    org.admin.update(deal_id, repId="rep:admin")
    org.admin.update("rep:ann", active=False)
    expected = feed.query_records("initiatives")
    assert feed_deal(feed, repId="rep:ann") == {"unchanged": 1}
    assert feed.query_records("initiatives") == expected


@pytest.mark.parametrize(("format", "without"), [("csv", None), ("csv", "version"), ("xlsx", None)])
def test_old_sheet_does_not_return_access_to_a_collaborator(org, feed, tmp_path, format, without):
    ann = org.add_rep("ann")
    project_id = org.admin.create("Project", initiativeId=create_deal(feed), name="Survey")
    org.admin.create("Milestone", id="milestone:1", projectId=project_id, name="Visit", assigneeId="rep:ann")
    exporter = Exporter(org, tmp_path)
    sheet = exporter.export_file("milestones", format).read_bytes()
    if without:
        sheet = edit_sheet(exporter("milestones"), without)
    org.admin.update("milestone:1", assigneeId=None)
    assert feed("milestones", sheet) == {"unchanged": 1}
    assert ann("{ initiatives { nodes { id } } }")["initiatives"]["nodes"] == []
    assert feed("milestones", sheet, "--overwrite") == {"updated": 1}


def test_conflict_is_reported_and_its_row_is_not_applied(org, feed):
    deal_id = create_deal(feed)
    org.admin.update(deal_id, stage="WON")
    conflict = {"line": 2, "recordId": deal_id, "field": "stage", "storedValue": "WON", "fileValue": "LOST"}
    assert feed_deal(feed, stage="LOST", name="Renamed") == {"conflicts": [conflict]}
    assert feed.query_records("initiatives", "name") == ["Roof"]
    result = feed.run("initiatives", feed.path.read_bytes())
    assert f'Conflict, line 2: stage of {deal_id} is "WON", and the file has "LOST".' in result.stdout
    assert result.stdout.endswith("0 deleted, 0 rejected, 1 in conflict.\n")
    assert result.exit_code == 1


def test_amount_is_not_combined_with_an_edited_currency(org, feed):
    deal_id = create_deal(feed, value="100 USD")
    org.admin.update(deal_id, value={"currency": "EUR"})
    assert feed_deal(feed, value="100.00 USD") == {"unchanged": 1}
    assert list_conflicts(feed_deal(feed, value="200 USD")) == [("value.currency", "EUR", "USD")]
    assert list_conflicts(feed_deal(feed, value="")) == [("value.currency", "EUR", None)]


def test_members_of_an_address_merge_separately(org, feed):
    header = "externalId,name,address.city,address.street\n"
    feed("customers", header + "c1,Acme,Oslo,Main St\n")
    (customer,) = org.admin("{ customers { nodes { id } } }")["customers"]["nodes"]
    org.admin.update(customer["id"], address={"city": "Bergen"})
    assert feed("customers", header + "c1,Acme,Oslo,\n") == {"updated": 1}
    assert feed.query_records("customers", "address") == [{"city": "Bergen"}]


def test_rule_does_not_clear_an_edited_value(org, feed):
    deal_id = create_deal(feed, stage="WON")
    org.admin.update(deal_id, closeDate="2026-03-01")
    assert list_conflicts(feed_deal(feed, stage="PROPOSAL")) == [("closeDate", "2026-03-01", None)]


def test_value_derived_from_a_stage_edit_follows_the_stage(org, feed):
    org.admin.update(create_deal(feed), stage="WON")
    assert feed_deal(feed, stage="WON") == {"unchanged": 1}
    assert feed_deal(feed, stage="PROPOSAL") == {"updated": 1}
    assert feed.query_records("initiatives", "closeDate") == [None]


def test_stage_does_not_clear_an_edited_step(org, feed):
    step_id = org.admin.create("PipelineStep", name="Demo", stage="QUALIFIED", position=1)
    org.admin.update(create_deal(feed), stepId=step_id)
    assert list_conflicts(feed_deal(feed, stage="PROPOSAL")) == [("stepId", step_id, None)]


def import_copy(org, directory):
    copy = Org(org.server)
    copy.import_records([line for line in map(json.loads, org.export_jsonl().splitlines()) if "repId" in line])
    return copy


def delete_and_restore(org, directory):
    (deal,) = org.admin("{ initiatives { nodes { id } } }")["initiatives"]["nodes"]
    org.admin.delete(deal["id"])
    org.admin(RESTORE_MUTATION, id=deal["id"])
    return org


def restore_backup(org, directory):
    return restore_copy(org, back_up(org, directory))


@pytest.mark.parametrize("transfer_org", [import_copy, delete_and_restore, restore_backup])
def test_base_that_history_lacks_survives(org, feed, tmp_path, transfer_org):
    deal_id = create_deal(feed, description="first")
    org.admin.update(deal_id, description="second")
    cursor = org.admin("{ changeCursor }")["changeCursor"]
    assert feed_deal(feed, description="second") == {"unchanged": 1}
    assert feed.get_changes_after(cursor) == []
    assert len(get_history(org.admin, deal_id)) == 2
    org.admin.update(deal_id, description="third")
    feed = Feeder(transfer_org(org, tmp_path), tmp_path)
    assert feed_deal(feed, description="second") == {"unchanged": 1}
    assert list_conflicts(feed_deal(feed, description="first")) == [("description", "third", "first")]
    feed.org.run_check()


def test_only_an_edited_record_stores_a_state_and_erase_removes_it(org, feed, shared_redis):
    deal_id = create_deal(feed)
    for name in "A", "B", "C":
        assert feed_deal(feed, name=name) == {"updated": 1}
    assert feed_deal(feed, name="C") == {"unchanged": 1}
    assert not shared_redis.hexists(org.build_key(deal_id), "_feed")
    org.admin.update(deal_id, name="D")
    feed_deal(feed, name="D")
    assert json.loads(shared_redis.hget(org.build_key(deal_id), "_feed")) == {"baseValues": {"name": "D"}}
    org.admin("mutation($id: ID!) { erase(id: $id) { deletedIds } }", id=deal_id)
    assert not shared_redis.exists(org.build_key(deal_id))


def test_edit_before_a_feed_of_release_0_2_0_is_found_in_history(org, feed, shared_redis):
    deal_id = create_deal(feed)
    org.admin.update(deal_id, description="Mine")
    feed_deal(feed, name="Roof 2")
    # That release stored the same hash and history, without this field.
    assert shared_redis.hdel(org.build_key(deal_id), "_feed") == 1
    assert list_conflicts(feed_deal(feed, name="Roof 2", description="Theirs")) == [("description", "Mine", "Theirs")]


def test_deleted_record_is_not_recreated(org, feed):
    deal_id = create_deal(feed)
    projects = "name,initiativeExternalId\nSurvey,d1\n"
    activities = "externalId,name,kind,initiativeExternalId\na1,Call,CALL,d1\n"
    assert feed("projects", projects) == feed("activities", activities) == {"created": 1}
    (project,) = org.admin("{ projects { nodes { id } } }")["projects"]["nodes"]
    org.admin.delete(project["id"])
    assert list_conflicts(feed("projects", projects)) == [("deleted", True, False)]
    org.admin.delete(deal_id, cascade=True)
    assert list_conflicts(feed("activities", activities)) == [("deleted", True, False)]
    assert list_conflicts(feed_deal(feed)) == [("deleted", True, False)]
    assert feed_deal(feed, deleted="true") == {"unchanged": 1}
    assert feed_deal(feed, "--overwrite") == {"created": 1}
    assert feed_deal(feed, deleted="true") == {"deleted": 1}
    assert feed_deal(feed) == {"created": 1}


def test_deleted_record_is_not_recreated_after_the_trash_expires(org, feed):
    contacts = "externalId,name,deleted\nc1,Ann,\nc2,Bob,{}\n"
    assert feed("contacts", contacts.format("")) == {"created": 2}
    org.admin.delete(org.admin("{ contacts { nodes { id } } }")["contacts"]["nodes"][0]["id"])
    assert feed("contacts", contacts.format("true"))["deleted"] == 1
    expire_trash(org)
    assert org.admin("{ trash { nodes { name } } }")["trash"]["nodes"] == []
    report = feed("contacts", contacts.format(""))
    assert report["created"] == 1
    assert [(item["line"], item["recordId"], item["field"]) for item in report["conflicts"]] == [(2, None, "deleted")]
    assert feed("contacts", contacts.format(""), "--overwrite") == {"created": 1, "unchanged": 1}
    org.run_check()


@pytest.mark.parametrize("has_manager_row", [True, False])
def test_feed_does_not_promote_a_manager_whom_a_person_demoted(org, feed, has_manager_row):
    header, boss_row, ann_row = (
        "name,email,managerEmail\n",
        "Boss,b@example.com,\n",
        "Ann,a@example.com,b@example.com\n",
    )
    feed("reps", header + boss_row + ann_row)
    query = '{ reps(filter: {name: {eq: "Boss"}}) { nodes { id role } } }'
    (boss,) = org.admin(query)["reps"]["nodes"]
    assert boss["role"] == "MANAGER"
    org.admin.update(org.admin("{ reps(last: 1) { nodes { id } } }")["reps"]["nodes"][0]["id"], managerId=None)
    org.admin.update(boss["id"], role="REP")
    rows = header + boss_row * has_manager_row + "Cy,c@example.com,b@example.com\n"
    assert "A manager must be a MANAGER or ADMIN" in feed("reps", rows)[2 + has_manager_row]
    assert org.admin(query)["reps"]["nodes"] == [boss | {"role": "REP"}]
    feed("reps", rows, "--overwrite")
    assert org.admin(query)["reps"]["nodes"] == [boss]


def test_deleted_column_merges_with_edits_and_restores(org, feed):
    deal_id = create_deal(feed)
    org.admin.update(deal_id, name="Mine")
    assert list_conflicts(feed_deal(feed, deleted="true")) == [("deleted", False, True)]
    assert feed_deal(feed, name="Mine") == {"unchanged": 1}
    for _ in range(2):
        assert feed_deal(feed, deleted="true") == {"deleted": 1}
        org.admin(RESTORE_MUTATION, id=deal_id)
        assert feed_deal(feed, deleted="true") == {"unchanged": 1}
        assert feed_deal(feed, name="Mine", deleted="false") == {"unchanged": 1}


def test_sheet_counts_as_a_person(org, feed, tmp_path):
    create_deal(feed)
    rows = Exporter(org, tmp_path)("initiatives")
    assert feed("initiatives", edit_sheet(rows, name="Edited")) == {"updated": 1}
    assert feed_deal(feed) == {"unchanged": 1}
    assert list_conflicts(feed_deal(feed, name="Other")) == [("name", "Edited", "Other")]
    assert list_conflicts(feed("initiatives", edit_sheet(rows, deleted="true"))) == [("deleted", False, True)]
    assert feed("initiatives", edit_sheet(rows, deleted="true"), "--overwrite") == {"deleted": 1}
    assert list_conflicts(feed_deal(feed)) == [("deleted", True, False)]


@pytest.mark.parametrize("version", ["", "99", "x"])
def test_sheet_row_with_an_unknown_version_has_no_base(org, feed, tmp_path, version):
    deal_id = create_deal(feed)
    rows = Exporter(org, tmp_path)("initiatives")
    org.admin.update(deal_id, name="Mine")
    report = feed("initiatives", edit_sheet(rows, "updatedAt", version=version))
    assert list_conflicts(report) == [("name", "Mine", "Roof")]
