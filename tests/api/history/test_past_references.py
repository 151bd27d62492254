"""`pipeline(asOf:)` follows references to reps, customers and steps as they were at that time."""

import pytest

from salesgraph.storage.history import history_tails
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from tests.api.history.test_pipeline import CURRENT_GROUPS, PIPELINE
from tests.support.history import ERASE_MUTATION, RESTORE_MUTATION, get_last_event_time

MERGE_MUTATION = 'mutation { mergeCustomers(targetId: "customer:other", sourceIds: ["customer:child"]) { movedCount } }'
REFERENCE_VARIABLES = [
    {"by": ["REP_MANAGER", "CUSTOMER_INDUSTRY", "CUSTOMER_ROOT", "STEP_PROBABILITY"]},
    {"by": ["CUSTOMER_TAGS", "CUSTOMER_UPDATED_AT_DAY", "CUSTOMER_VERSION"]},
    {"by": [], "filter": {"customer": {"root": {"industry": {"eq": "Holding"}}}}},
    {"by": [], "filter": {"customer": {"address": {"isNull": True}}}},
    {"by": [], "filter": {"rep": {"manager": {"attributes": [{"path": "office.city", "eq": "Oslo"}]}}}},
    {"by": [], "filter": {"rep": {"manager": {"attributes": [{"path": "office", "isNull": True}]}}}},
    {"by": [], "filter": {"rep": {"inMyTeam": True}}},
]


def query_reports(client, query, **variables):
    query = query.replace("key count", "key count weightedSum { amount }")
    results = [client(query, **variables, **report_variables) for report_variables in REFERENCE_VARIABLES]
    return [result["pipeline"] if "pipeline" in result else result["initiatives"]["groups"] for result in results]


@pytest.mark.cache_matrix
def test_pipeline_matches_groups_recorded_before_referenced_records_changed(org):
    admin = org.admin
    manager, ann = org.add_rep("manager", "MANAGER"), org.add_rep("ann")
    parent_id = admin.create("Customer", industry="Holding")
    child_id = admin.create("Customer", id="customer:child", industry="Roofs", parentId=parent_id, tags=["x"])
    admin.create("Customer", id="customer:other", industry="Solar")
    step_id = admin.create("PipelineStep", stage="PROSPECT", probability=30, position=1)
    fields = {"value": {"amount": "10"}, "customerId": child_id, "stepId": step_id}
    initiative_id = ann.create("Initiative", **fields)
    writes = [
        lambda: admin.update(ann.id, managerId=manager.id),
        lambda: admin.update(manager.id, attributes={"office": {"city": "Oslo"}}, managerId=admin.id),
        lambda: admin.update(step_id, probability=70),
        lambda: admin.update(child_id, industry="Tiles", address={"city": "Oslo"}, tags=["y", "z"]),
        lambda: (admin.update(child_id, parentId=None), admin.delete(parent_id)),
        lambda: (admin(RESTORE_MUTATION, id=parent_id), admin.update(child_id, parentId=parent_id)),
        lambda: admin(MERGE_MUTATION),
        lambda: (admin.update(initiative_id, stepId=None), admin.delete(step_id)),
        lambda: (admin.update(ann.id, managerId=None), admin.delete(manager.id)),
        lambda: admin.create("Customer", id=parent_id + "0", industry="Holding"),
    ]
    expected_by_time = {}
    for write in writes:
        write()
        expected_by_time[get_last_event_time(admin)] = query_reports(admin, CURRENT_GROUPS)
    assert len(expected_by_time) == len(writes)
    for timestamp, expected in expected_by_time.items():
        assert query_reports(admin, PIPELINE, at=timestamp) == expected


def test_deleted_customer_is_distinguished_from_a_reuse_of_its_id_until_erased(org):
    admin, ann = org.admin, org.add_rep("ann")
    customer_id = admin.create("Customer", id="customer:a", industry="Roofs")
    initiative_id = ann.create("Initiative", customerId=customer_id)
    timestamp = get_last_event_time(admin)
    ann.update(initiative_id, customerId=None)
    admin.delete(customer_id)
    admin.create("Customer", id=customer_id, industry="Solar")
    assert ann(PIPELINE, at=timestamp, by=["CUSTOMER_INDUSTRY"])["pipeline"][0]["key"] == ["Roofs"]
    admin(ERASE_MUTATION, id=customer_id)
    assert ann(PIPELINE, at=timestamp, by=["CUSTOMER_INDUSTRY"])["pipeline"][0]["key"] == [None]


def test_customer_imported_without_a_creation_time_has_its_earliest_values(org):
    initiative = {"id": "initiative:a", "name": "a", "repId": org.admin.id, "createdAt": "2020-01-01T00:00:00Z"}
    org.import_records(
        [{"id": "customer:a", "name": "a", "industry": "Roofs"}, initiative | {"customerId": "customer:a"}]
    )
    org.admin.update("customer:a", industry="Solar")
    groups = org.admin(PIPELINE, at="2021-01-01T00:00:00Z", by=["CUSTOMER_INDUSTRY"])["pipeline"]
    assert [group["key"] for group in groups] == [["Roofs"]]


def test_only_changed_histories_are_read_and_each_version_only_once(org, monkeypatch):
    admin = org.admin
    initiative_ids = [admin.create("Initiative") for _ in range(6)]
    admin.update(initiative_ids[0], stage="QUALIFIED")
    first_time = get_last_event_time(admin)
    admin.update(initiative_ids[1], stage="WON")
    second_time = get_last_event_time(admin)
    admin.update(initiative_ids[2], stage="LOST")
    read_ids = []
    original_load = ReadTransaction.load

    async def record_load(snapshot, reader, keys):
        if reader.name == "history_tails":
            read_ids.extend(key.partition(":history")[0] for key in keys[0].arguments[2:])
        return await original_load(snapshot, reader, keys)

    def count_by_stage(timestamp):
        read_ids.clear()
        return {group["key"][0]: group["count"] for group in admin(PIPELINE, at=timestamp, by=["STAGE"])["pipeline"]}

    monkeypatch.setattr(ReadTransaction, "load", record_load)
    assert count_by_stage(first_time) == {"PROSPECT": 5, "QUALIFIED": 1}
    assert sorted(read_ids) == sorted(initiative_ids[1:3])
    admin.update(initiative_ids[2], stage="PROPOSAL")
    assert count_by_stage(second_time) == {"PROSPECT": 4, "QUALIFIED": 1, "WON": 1}
    assert read_ids == [initiative_ids[2]]


@pytest.mark.parametrize("update_count", [3, 4, 5, 8, 9])
def test_tails_around_the_step_size_and_the_entry_limit(org, monkeypatch, update_count):
    monkeypatch.setattr(history_tails, "MAX_TAIL_ENTRIES", 8)
    initiative_id = org.admin.create("Initiative", probability=0)
    timestamps = []
    for probability in range(1, update_count + 1):
        timestamps.append(get_last_event_time(org.admin))
        org.admin.update(initiative_id, probability=probability)
    for probability, timestamp in reversed(list(enumerate(timestamps))):
        assert org.admin(PIPELINE, at=timestamp, by=["PROBABILITY"])["pipeline"][0]["key"] == [str(probability)]
