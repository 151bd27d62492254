"""`Initiative.timeline`."""

import json
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from salesgraph.storage.history import timeline_index
from tests.support.harness import Org, get_type_name
from tests.support.history import (
    ERASE_MUTATION,
    EVENT_SELECTION,
    RESTORE_MUTATION,
    get_actions,
    get_events,
    get_history,
)
from tests.support.websocket_client import Socket

TIMELINE_QUERY = f"""query($id: ID! = "initiative:1", $first: Int, $after: String) {{
  initiative(id: $id) {{
    timeline(first: $first, after: $after) {{
      totalCount nodes {{ {EVENT_SELECTION} }} pageInfo {{ hasNextPage endCursor }}
    }}
  }}
}}"""
BATCH_MUTATION = "mutation($operations: [Operation!]!) { applyBatch(operations: $operations) { __typename } }"
PARENT_TYPES = {"project": "initiative", "team": "project", "milestone": "project", "member": "team"}


@pytest.fixture
def other_worker_admin(org, serve):
    return org.admin.with_server(serve(cache_mb=0))


def get_page(client, **arguments):
    return client(TIMELINE_QUERY, **arguments)["initiative"]["timeline"]


def get_timeline(client, **arguments):
    """Return all events, following pagination."""
    nodes = []
    while True:
        page = get_page(client, **arguments)
        nodes += page["nodes"]
        if not page["pageInfo"]["hasNextPage"]:
            assert page["totalCount"] == len(nodes)
            return nodes
        arguments["after"] = page["pageInfo"]["endCursor"]


class RandomHistory:
    """Makes random writes, and tracks the parent of each live or trashed record."""

    def __init__(self, admin, random, owner_ids):
        self.admin, self.random, self.owner_ids = admin, random, owner_ids
        self.live_ids = {admin.create("Initiative", id=f"initiative:{n}", repId=owner_ids[0]) for n in range(2)}
        self.parent_ids = {}
        self.deleted_ids = []

    def choose_id(self, *type_keys):
        candidates = sorted(id for id in self.live_ids if id.partition(":")[0] in type_keys)
        return self.random.choice(candidates) if candidates else None

    def get_root_id(self, id):
        return self.get_root_id(self.parent_ids[id]) if id in self.parent_ids else id

    def apply_write(self, step):
        action = self.random.choice(["create"] * 5 + ["update", "move", "delete"] * 2 + ["restore", "transfer"])
        type_key = self.random.choice(list(PARENT_TYPES))
        parent_field = PARENT_TYPES[type_key] + "Id"
        id, parent_id = self.choose_id(type_key), self.choose_id(PARENT_TYPES[type_key])
        if action == "create" and parent_id:
            id = f"{type_key}:{step}"
            fields = {parent_field: parent_id}
            if type_key == "milestone":
                fields["assigneeId"] = self.random.choice(self.owner_ids)
            self.live_ids.add(self.admin.create(get_type_name(id), id=id, **fields))
            self.parent_ids[id] = parent_id
        elif action == "move" and id:
            self.admin.update(id, **{parent_field: parent_id})
            self.parent_ids[id] = parent_id
        elif action == "delete" and id:
            self.live_ids -= set(self.admin.delete(id, cascade=True))
            self.deleted_ids.append(id)
        elif action == "restore" and self.deleted_ids:
            id = self.deleted_ids.pop()
            self.live_ids |= set(self.admin(RESTORE_MUTATION, id=id)["restore"]["restoredIds"])
        elif action == "transfer":
            self.admin.update(self.choose_id("initiative"), repId=self.random.choice(self.owner_ids))
        else:
            self.admin.update(self.choose_id("initiative", *PARENT_TYPES), name=str(step))


@pytest.mark.parametrize(("seed", "cache_mb"), [(0, 256), (1, 256), (2, 0)])
def test_timeline_equals_filtered_events(org, seed):
    random = Random(seed)
    reps = [org.add_rep("ann"), org.add_rep("bob")]
    history = RandomHistory(org.admin, random, [rep.id for rep in reps])
    for step in range(100):
        history.apply_write(step)
        if random.random() > 0.2:
            continue
        client = random.choice([org.admin, *reps])
        events = get_events(client, first=1000)[::-1]
        for id in "initiative:0", "initiative:1":
            expected = [event for event in events if history.get_root_id(event["recordId"]) == id]
            if expected:
                assert get_timeline(client, id=id, first=random.choice([15, 100])) == expected, step
            else:
                assert client(TIMELINE_QUERY, id=id)["initiative"] is None


def test_cursor_survives_writes(org):
    admin = org.admin
    admin.create("Initiative", id="initiative:1", projects=[{"id": f"project:{n}", "name": "x"} for n in range(4)])
    cursor = get_page(admin, first=2)["pageInfo"]["endCursor"]
    admin.update("project:0", name="y")
    admin(ERASE_MUTATION, id="project:2")
    admin.delete("project:1")
    assert get_actions(get_page(admin, after=cursor)["nodes"]) == [
        ("CREATED", id) for id in ["project:1", "project:0", "initiative:1"]
    ]
    assert len(get_timeline(admin)) == 6
    admin(ERASE_MUTATION, id="project:1")
    assert len(get_timeline(admin)) == 4
    assert admin.get_error(TIMELINE_QUERY, after="x")["code"] == "BAD_USER_INPUT"


def test_reused_id_and_record_created_and_deleted_in_one_batch(org):
    admin = org.admin
    admin.create("Initiative", id="initiative:1", projects=[{"id": "project:1", "name": "x"}])
    admin.create("Initiative", id="initiative:2")
    assert len(get_timeline(admin)) == 2
    operations = [
        {"createProject": {"input": {"id": "project:2", "name": "x", "initiativeId": "initiative:1"}}},
        {"deleteProject": {"id": "project:2"}},
        {"createCustomer": {"input": {"name": "x"}}},
    ]
    admin(BATCH_MUTATION, operations=operations)
    assert get_actions(get_timeline(admin))[:2] == [("DELETED", "project:2"), ("CREATED", "project:2")]
    admin.delete("project:1")
    admin.create("Project", id="project:1", initiativeId="initiative:2")
    assert get_actions(get_timeline(admin))[0] == ("DELETED", "project:1")
    assert get_actions(get_timeline(admin, id="initiative:2")) == [
        ("CREATED", "project:1"),
        ("CREATED", "initiative:2"),
    ]


def test_imported_history_is_ordered_by_time(org, server):
    admin = org.admin
    admin.create("Initiative", id="initiative:1", projects=[{"id": "project:1", "name": "x"}])
    for index, id in enumerate(["project:1", "initiative:1"] * 2):
        admin.update(id, name=str(index))
    records = [json.loads(line) for line in org.export_jsonl().splitlines()]
    target = Org(server)
    target.import_records(record for record in records if record["id"] in ("initiative:1", "project:1"))
    timeline = get_timeline(target.admin, first=2)
    assert [event["at"] for event in timeline] == [event["at"] for event in get_timeline(admin)]
    for id in "initiative:1", "project:1":
        assert [event for event in timeline if event["recordId"] == id] == get_history(target.admin, id)


def test_live_timeline_follows_writes_of_another_worker(org, other_worker_admin):
    org.admin.create("Initiative", id="initiative:1", projects=[{"id": "project:1", "name": "x"}])
    query = (
        'subscription { live { initiative(id: "initiative:1") { timeline(first: 1) { nodes { action recordId } } } } }'
    )

    def receive_actions():
        return get_actions(socket.receive_data()["live"]["initiative"]["timeline"]["nodes"])

    with Socket.from_client(org.admin).subscribe(query) as socket:
        assert receive_actions() == [("CREATED", "project:1")]
        other_worker_admin.create("Team", id="team:1", projectId="project:1")
        assert receive_actions() == [("CREATED", "team:1")]
        other_worker_admin.delete("team:1")
        assert receive_actions() == [("DELETED", "team:1")]
        other_worker_admin(ERASE_MUTATION, id="team:1")
        assert receive_actions() == [("CREATED", "project:1")]


def test_write_patches_the_index_without_rebuilding_it(org, monkeypatch):
    admin = org.admin
    admin.create("Initiative", id="initiative:1", projects=[{"id": f"project:{n}", "name": "x"} for n in range(200)])
    cursor = get_page(admin, first=190)["pageInfo"]["endCursor"]
    monkeypatch.delattr(timeline_index, "_build_index")
    for name in "abc":
        admin.update("project:5", name=name)
        assert get_actions(get_page(admin, first=1)["nodes"]) == [("UPDATED", "project:5")]
        assert get_actions(get_page(admin, first=1, after=cursor)["nodes"]) == [("CREATED", "project:9")]
    assert get_page(admin)["totalCount"] == 204


def test_reads_during_concurrent_writes_are_consistent_and_lose_no_event(org, other_worker_admin):
    admin = org.admin
    admin.create("Initiative", id="initiative:1", projects=[{"id": "project:1", "name": "x"}])

    query = """{ initiative(id: "initiative:1") {
      projects { nodes { name } } timeline(first: 10) { nodes { changes { to } } }
    } }"""

    def write_records():
        for index in range(20):
            team_id = other_worker_admin.create("Team", projectId="project:1")
            other_worker_admin.update("project:1", name=str(index))
            other_worker_admin.delete(team_id)

    with ThreadPoolExecutor(1) as executor:
        writer = executor.submit(write_records)
        while not writer.done():
            initiative = admin(query)["initiative"]
            names = [change["to"] for event in initiative["timeline"]["nodes"] for change in event["changes"]]
            assert (names or ["x"])[0] == initiative["projects"]["nodes"][0]["name"]
        writer.result()
    assert get_timeline(admin) == get_events(admin, types=["INITIATIVE", "PROJECT", "TEAM"])[::-1]
