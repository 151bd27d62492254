"""`funnel`: the definitions, access, and the cache of stage paths."""

import pytest

from salesgraph.storage.history import stage_paths
from tests.api.history.test_fed_pipeline import feed_deals
from tests.support.history import ERASE_MUTATION, RESTORE_MUTATION
from tests.support.websocket_client import Socket

FUNNEL = """query($period: Period!, $filter: InitiativeFilter) { funnel(period: $period, filter: $filter) {
  excludedCount stages { stage enteredCount advancedCount conversionRate medianDays } } }"""
ALL_DATES = {"dates": {"from": "0001-01-01", "to": "9999-12-31"}}


def query_funnel(client, period=ALL_DATES, **filter):
    """Return `excludedCount`, and each field of the stages as a list."""
    funnel = client(FUNNEL, period=period, filter=filter)["funnel"]
    return funnel | {name: [stage[name] for stage in funnel["stages"]] for name in funnel["stages"][0]}


def count_entered(client, period=ALL_DATES, **filter):
    return query_funnel(client, period, **filter)["enteredCount"]


def create_path(client, stages, **fields):
    first_stage, *later_stages = stages.split()
    id = client.create("Initiative", stage=first_stage, **fields)
    for stage in later_stages:
        client.update(id, stage=stage)
    return id


def build_line(key, first_stage, *changes):
    """Return an import line for an initiative created on 1 January 2026. Each change is (day, stage)."""
    history = [{"action": "CREATED", "at": "2026-01-01T00:00:00.000Z", "via": "api"}]
    stage = first_stage
    for day, new_stage in changes:
        change = {"field": "stage", "from": stage, "to": new_stage}
        history.append(
            {"action": "UPDATED", "at": f"2026-01-{day:02}T00:00:00.000Z", "via": "api", "changes": [change]}
        )
        history[-1]["version"] = len(history) - 1
        stage = new_stage
    times = {"createdAt": history[0]["at"], "updatedAt": history[-1]["at"], "version": len(history)}
    return {"id": f"initiative:{key}", "name": key, "repId": "rep:admin", "stage": stage, "history": history} | times


def test_counts_follow_the_furthest_stage(org):
    expected_by_path = {
        "PROSPECT": [1, 0, 0, 0],
        "PROSPECT LOST": [1, 0, 0, 0],
        "PROPOSAL": [1, 1, 1, 0],
        "PROSPECT WON": [1, 1, 1, 1],
        "PROSPECT PROPOSAL PROSPECT QUALIFIED LOST": [1, 1, 1, 0],
        "PROSPECT LOST QUALIFIED": [1, 1, 0, 0],
        "QUALIFIED WON PROPOSAL": [1, 1, 1, 1],
        "WON": [0, 0, 0, 0],
        "LOST PROSPECT WON": [0, 0, 0, 0],
    }
    for path, expected in expected_by_path.items():
        create_path(org.admin, path, name=path)
        assert count_entered(org.admin, name={"eq": path}) == expected, path
    funnel = query_funnel(org.admin)
    assert funnel["stage"] == ["PROSPECT", "QUALIFIED", "PROPOSAL", "WON"]
    assert (funnel["excludedCount"], funnel["advancedCount"]) == (2, [5, 4, 2, 0])
    assert funnel["conversionRate"] == ["0.7143", "0.8000", "0.5000", None]
    assert query_funnel(org.admin, name={"eq": "none"})["conversionRate"] == [None] * 4


def test_median_uses_each_completed_stay(org):
    org.import_records(
        [
            build_line("a", "PROSPECT", (2, "QUALIFIED"), (5, "PROSPECT"), (15, "WON")),
            build_line("b", "PROSPECT", (3, "QUALIFIED"), (7, "LOST"), (20, "PROPOSAL")),
            build_line("open", "PROSPECT"),
        ]
    )
    assert query_funnel(org.admin)["medianDays"] == ["2.0000", "3.5000", None, None]


def test_first_stay_needs_a_known_start(org, tmp_path):
    ids = feed_deals(org, tmp_path)
    line = {"id": "initiative:a", "name": "a", "repId": "rep:admin", "stage": "QUALIFIED", "version": 4}
    org.import_records([line | {"createdAt": "2020-01-01T00:00:00Z", "updatedAt": "2021-01-01T00:00:00Z"}])
    org.admin.update("initiative:a", stage="WON")
    org.admin.update(ids["open"], stage="WON")
    funnel = query_funnel(org.admin)
    assert (funnel["excludedCount"], funnel["enteredCount"], funnel["medianDays"]) == (2, [3, 3, 3, 2], [None] * 4)
    org.admin.update(ids["given"], stage="LOST")
    # The file gives a time in February 2017.
    assert float(query_funnel(org.admin)["medianDays"][2]) > 3000


def test_period_uses_start_date_or_else_local_creation_date(org):
    org.admin('mutation { updateOrg(input: {timeZone: "America/Los_Angeles"}) { __typename } }')
    fields_by_key = {
        "early": {"createdAt": "2026-01-01T07:59:59.999Z"},
        "first": {"createdAt": "2026-01-01T08:00:00Z"},
        "last": {"createdAt": "2026-02-01T07:59:59.999Z"},
        "late": {"createdAt": "2026-02-01T08:00:00Z"},
        "started": {"createdAt": "2020-01-01T00:00:00Z", "startDate": "2026-01-31", "stage": "QUALIFIED"},
        "postponed": {"createdAt": "2026-01-15T00:00:00Z", "startDate": "2026-02-01", "stage": "PROPOSAL"},
    }
    org.import_records(
        [{"id": f"initiative:{key}", "name": key, "repId": "rep:admin"} | item for key, item in fields_by_key.items()]
    )
    assert count_entered(org.admin, {"dates": {"from": "2026-01-01", "to": "2026-01-31"}}) == [3, 1, 0, 0]
    create_path(org.admin, "PROSPECT")
    assert count_entered(org.admin, {"within": {"unit": "DAY", "from": -1, "to": 0}}) == [1, 0, 0, 0]


@pytest.mark.cache_matrix
def test_result_follows_access_deletes_restores_and_reused_ids(org):
    admin, ann = org.admin, org.add_rep("ann")
    id = create_path(ann, "PROSPECT PROPOSAL LOST")
    create_path(admin, "PROSPECT WON")
    assert (count_entered(admin), count_entered(ann)) == ([2, 2, 2, 1], [1, 1, 1, 0])
    ann.delete(id)
    assert count_entered(ann) == [0, 0, 0, 0]
    admin(RESTORE_MUTATION, id=id)
    assert count_entered(ann) == [1, 1, 1, 0]
    ann.delete(id)
    create_path(ann, "PROSPECT QUALIFIED LOST", id=id)
    assert count_entered(ann) == [1, 1, 0, 0]
    admin.update(id, repId=admin.id)
    assert (count_entered(admin), count_entered(ann)) == ([2, 2, 1, 1], [0, 0, 0, 0])


def test_long_histories_are_read_in_several_calls(org, monkeypatch):
    monkeypatch.setattr(stage_paths, "ENTRIES_PER_READ", 3)
    changes = [(day, "QUALIFIED" if day % 2 else "PROSPECT") for day in range(3, 24)]
    org.import_records([build_line(key, "PROSPECT", *changes, (24, "WON"), (25, "LOST")) for key in "abc"])
    org.admin.update("initiative:a", tags=["stage", "WON"])
    assert count_entered(org.admin) == [3, 3, 3, 3]
    assert query_funnel(org.admin)["medianDays"] == ["1.0000", "1.0000", None, None]


def test_only_changed_initiatives_are_reread(org, monkeypatch):
    ids = [create_path(org.admin, "PROSPECT QUALIFIED") for _ in range(3)]
    assert count_entered(org.admin) == [3, 3, 0, 0]
    read_ids = []
    read_paths = stage_paths._read_paths

    def record_read(snapshot, initiatives):
        read_ids.extend(initiatives["id"].to_pylist())
        return read_paths(snapshot, initiatives)

    monkeypatch.setattr(stage_paths, "_read_paths", record_read)
    org.admin.update(ids[1], stage="WON")
    assert count_entered(org.admin) == [3, 3, 1, 1]
    assert read_ids == [ids[1]]


@pytest.mark.parametrize(("is_erased", "expected"), [(False, [2, 2, 0, 0]), (True, [1, 1, 1, 1])])
def test_write_between_columns_and_histories_gives_one_snapshot(org, serve, monkeypatch, is_erased, expected):
    writer = org.admin.with_server(serve(cache_mb=32))
    ids = [create_path(writer, "PROSPECT QUALIFIED") for _ in range(2)]
    read_paths = stage_paths._read_paths

    def write_and_read(snapshot, initiatives):
        monkeypatch.undo()
        writer.update(ids[0], stage="WON")
        writer.update(ids[0], stage="LOST")
        if is_erased:
            writer(ERASE_MUTATION, id=ids[1])
        return read_paths(snapshot, initiatives)

    monkeypatch.setattr(stage_paths, "_read_paths", write_and_read)
    assert count_entered(org.admin) == expected
    assert count_entered(org.admin)[3] == 1


def test_cached_response_changes_at_midnight(org, clock):
    clock.set_time("2030-01-01T23:59:00Z")
    create_path(org.admin, "QUALIFIED", startDate="2030-01-01")
    today = {"within": {"unit": "DAY", "from": 0, "to": 0}}
    assert count_entered(org.admin, today) == [1, 1, 0, 0]
    clock.set_time("2030-01-02T00:00:01Z")
    assert count_entered(org.admin, today) == [0, 0, 0, 0]


@pytest.mark.parametrize(("first_date", "field"), [("2026-02-30", "period.dates.from"), ("2026-04-01", "period.dates")])
def test_invalid_period_is_rejected(org, first_date, field):
    error = org.admin.get_error(FUNNEL, period={"dates": {"from": first_date, "to": "2026-03-31"}})
    assert (error["code"], error["field"]) == ("BAD_USER_INPUT", field)


def test_live_result_follows_stage_changes(org):
    id = create_path(org.admin, "PROSPECT")
    query = "subscription($period: Period!) { live { funnel(period: $period) { stages { enteredCount } } } }"
    with Socket.from_client(org.admin).subscribe(query, period=ALL_DATES) as socket:
        for expected, next_stage in ([1, 0, 0, 0], "PROPOSAL"), ([1, 1, 1, 0], "WON"), ([1, 1, 1, 1], "WON"):
            assert [stage["enteredCount"] for stage in socket.receive_data()["live"]["funnel"]["stages"]] == expected
            org.admin.update(id, stage=next_stage)


def test_restored_backup_does_not_reuse_cached_paths(org, tmp_path):
    id = create_path(org.admin, "PROSPECT")
    org.run_cli_in_process("backup", "--output", tmp_path / "backup")
    org.admin.update(id, stage="WON")
    assert count_entered(org.admin) == [1, 1, 1, 1]
    org.run_cli_in_process("restore", tmp_path / "backup", "--replace")
    org.admin.update(id, stage="QUALIFIED")
    assert count_entered(org.admin) == [1, 1, 0, 0]
