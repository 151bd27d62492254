"""A differential runner that also restores and erases, and compares history, events, trash, sync and pipelines."""

import time
from collections import Counter
from datetime import UTC, datetime

from tests.support.devices import Device, get_visible_records
from tests.support.history import ERASE_MUTATION, EVENT_SELECTION, RESTORE_MUTATION, TRASH_QUERY, get_events
from tests.support.model.access import Access
from tests.support.model.generators import FilterGenerator, QueryGenerator, WriteGenerator
from tests.support.model.history import HistoryModel, get_tracked_fields, strip_nulls, undo_changes
from tests.support.model.reference_model import OrgModel, RejectedError, get_identity, to_canonical_json
from tests.support.model.runner import DifferentialRunner
from tests.support.model.types import LISTABLE_TYPES, get_type_name
from tests.support.model.visibility import RepView

HISTORIES_QUERY = (
    f"query($ids: [ID!]!) {{ nodes(ids: $ids) {{ history(first: 200) {{ nodes {{ {EVENT_SELECTION} }} }} }} }}"
)
PAST_TARGET_TYPES = "Rep", "Customer", "PipelineStep"
EDGE_CASE_ATTRIBUTES = [
    {},
    {"a": {}},
    {"a": {"b": {}}},
    {"a": {"b": 1}},
    {"a": []},
    {"a": None},
    {"a\\": {".": [{}]}},
    None,
]


class HistoryRunner(DifferentialRunner):
    def __init__(self, org, seed, servers=(), model_class=HistoryModel):
        # The initiatives at each timestamp, and when each initiative version entered its stage.
        self.initiatives_by_time, self.stage_entered_at, self.devices = {}, {}, {}
        self.targets_by_time = {}
        super().__init__(org, seed, servers, model_class=model_class)

    def run_step(self):
        steps = [self.write_random] * 4 + [self.change_deal, self.delete_random, self.restore_random] * 3
        self.rng.choice([*steps, self.reuse_id, self.move_project, self.erase_random])()
        time.sleep(0.002)
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        time.sleep(0.002)
        self.record_past_state(now)

    def record_past_state(self, timestamp):
        self.initiatives_by_time[timestamp] = self.model.get_all("Initiative")
        self.targets_by_time[timestamp] = [record for name in PAST_TARGET_TYPES for record in self.model.get_all(name)]

    def build_past_view(self, rep_id, as_of):
        """Return the rep's view, with the reps, customers and steps of `as_of` that have not been erased."""
        view = RepView(self.model, rep_id)
        view.records = {id: record for id, record in view.records.items() if get_type_name(id) not in PAST_TARGET_TYPES}
        targets = self.targets_by_time[as_of]
        view.records |= {record["id"]: record for record in targets if get_identity(record) in self.model.events}
        return view

    def pick_caller_id(self):
        return self.rng.choice([*self.get_caller_ids(), "rep:admin", "rep:admin"])

    def pick_writer(self):
        rep_id = self.pick_caller_id()
        return rep_id, WriteGenerator(self.rng, self.model, rep_id, 0.05)

    def change_deal(self):
        rep_id, writes = self.pick_writer()
        id = writes.pick_id("Initiative")
        inputs = [
            writes.generate_input("Initiative", is_create=False),
            {"attributes": self.rng.choice(EDGE_CASE_ATTRIBUTES)},
        ]
        selected = self.rng.sample(inputs, self.rng.choice([1, 1, 2]))
        self.write(rep_id, [("update", "Initiative", {"id": id, "input": input}) for input in selected])

    def move_project(self):
        rep_id, writes = self.pick_writer()
        input = {"initiativeId": writes.pick_id("Initiative")}
        self.write(rep_id, [("update", "Project", {"id": writes.pick_id("Project"), "input": input})])

    def delete_random(self):
        rep_id, writes = self.pick_writer()
        type_name = self.rng.choice([*LISTABLE_TYPES, "Initiative", "Initiative", "Project", "Customer"])
        if (id := writes.pick_id(type_name)) != "rep:admin":
            self.write(rep_id, [("delete", type_name, {"id": id, "cascade": True})])

    def reuse_id(self):
        rep_id, writes = self.pick_writer()
        type_name = self.rng.choice(["Initiative", "Initiative", "Project", "Customer"])
        id = writes.pick_id(type_name)
        delete = "delete", type_name, {"id": id, "cascade": True}
        rename = "update", type_name, {"id": id, "input": {"name": "Renamed"}}
        batch = [delete, writes.generate_create(type_name, id=id), *self.rng.choice([[], [rename], [delete]])]
        self.write(rep_id, self.rng.choice([[], [rename]]) + batch)

    def pick_deleted_id(self):
        roots = [entry.root for entry in self.model.trash.values()]
        return self.rng.choice([*list(dict.fromkeys(roots)) * 3, *self.model.trash, ("rep:nobody",)])[0]

    def restore_random(self):
        """Attempt a restore as several callers, to cover rejections of unauthorized ones."""
        id = self.pick_deleted_id()
        for rep_id in [*self.rng.sample(self.get_caller_ids(), 2), self.pick_caller_id()]:
            if not self.restore_as(rep_id, id):
                return

    def restore_as(self, rep_id, id):
        """Restore `id` as `rep_id`, and return the error code or None."""
        before = self.model.records
        response = self.get_client(rep_id).post(RESTORE_MUTATION, {"id": id}).json()
        if not self.compare_result("restore", response, "restoredIds", rep_id, id):
            return response["errors"][0]["extensions"]["code"]
        # The model has not seen the creation time of a record that one batch created and deleted.
        undated_ids = [id for id, record in self.model.records.items() if "createdAt" not in record]
        for node in self.org.admin("query($ids: [ID!]!) { nodes(ids: $ids) { id createdAt } }", ids=undated_ids)[
            "nodes"
        ]:
            self.model.records[node["id"]]["createdAt"] = node["createdAt"]
        self.record_commit(before)
        return None

    def erase_random(self):
        live_ids = [id for id in self.model.records if id not in ("rep:admin", "org:1")]
        id = self.rng.choice([self.pick_deleted_id(), self.rng.choice(live_ids)])
        rep_id, cascade = self.rng.choice([self.pick_caller_id(), "rep:admin"]), self.rng.draw_bool(0.7)
        response = self.get_client(rep_id).post(ERASE_MUTATION, {"id": id, "cascade": cascade}).json()
        if self.compare_result("erase", response, "deletedIds", rep_id, id, cascade):
            self.clients.pop(id, None)

    def compare_result(self, verb, response, field, *arguments):
        """Apply `verb` to the model, assert that `response` matches, and return whether it succeeded."""
        try:
            ids = getattr(self.model, verb)(*arguments)
        except RejectedError as rejection:
            assert "errors" in response, (verb, arguments, rejection.errors)
            assert response["errors"][0]["extensions"]["code"] in rejection.errors, (arguments, response)
            self.outcomes[f"{verb} rejected"] += 1
            return False
        assert "errors" not in response, (arguments, response)
        assert sorted(response["data"][verb][field]) == sorted(ids)
        self.outcomes[verb] += 1
        return True

    def compare_histories(self, rep_id="rep:admin"):
        records = list(self.model.records.values())
        visible = RepView(self.model, rep_id).records
        nodes = self.get_client(rep_id)(HISTORIES_QUERY, ids=[record["id"] for record in records])["nodes"]
        for record, node in zip(records, nodes, strict=True):
            assert (node is not None) == (record["id"] in visible), (rep_id, record)
            if node is None:
                continue
            history, expected = node["history"]["nodes"], self.model.events[get_identity(record)][::-1]
            assert [event["action"] for event in history] == [action for action, *_ in expected], record
            fields = get_tracked_fields(record)
            for event, (_, actor, _, state) in zip(history, expected):
                expected_fields = get_tracked_fields(state)
                untracked = self._get_untracked_patch(state)
                assert to_canonical_json(strip_nulls(fields | untracked)) == to_canonical_json(
                    strip_nulls(expected_fields | untracked)
                )
                assert event["actor"] in (None, {"id": actor})
                # A change of the rate history lists only the differing rates, so it cannot be undone by assignment.
                changes = [change for change in event["changes"] if change["field"] != "exchangeRateHistory"]
                fields = undo_changes(fields, changes)

    def _get_untracked_patch(self, state):
        """Return a patch that clears a server-assigned time and a link that changed without an event."""
        patch = {}
        if "occurredAt" not in state:
            patch["occurredAt"] = None
        if get_identity(state) in self.model.unlinked:
            patch["contactId"] = None
        return patch

    def compare_events(self, rep_id):
        model, access = self.model, Access(self.model, rep_id)
        expected = Counter(
            (action, key[0], *sorted([key[0], *other_ids]), bool(model.find_live(key)))
            for key, record_events in model.events.items()
            for action, _, other_ids, _ in record_events
            if model.can_read_events(access, key)
        )
        if access.is_admin:
            expected.update(("DELETED", ids[0], *sorted(ids), False) for ids in model.erasures)
        actual_events = get_events(self.get_client(rep_id), first=self.rng.choice([37, 1000]))
        actual = [
            (event["action"], event["recordId"], *sorted(event["recordIds"]), bool(event["node"]))
            for event in actual_events
        ]
        assert Counter(actual) == expected, rep_id
        assert len({event["eventId"] for event in actual_events}) == len(actual_events)

    def compare_trash(self, rep_id):
        model = self.model
        sizes = Counter(entry.root for entry in model.trash.values())
        access = Access(model, rep_id)
        expected = [
            (key[0], entry.record["name"], sizes[key])
            for key, entry in reversed(model.trash.items())
            if entry.root == key and model.can_restore(access, key)
        ]
        nodes = self.get_client(rep_id)(TRASH_QUERY, first=1000)["trash"]["nodes"]
        assert [(node["recordId"], node["name"], node["recordCount"]) for node in nodes] == expected, rep_id

    def compare_device(self, rep_id):
        client = self.get_client(rep_id)
        device = self.devices.setdefault(client.token, Device(client))
        device.sync()
        assert device.records == get_visible_records(client)
        assert set(device.records) == set(RepView(self.model, rep_id).records)

    def compare_pipeline(self, as_of):
        rng, model, rep_id = self.rng, self.model, self.pick_caller_id()
        view = self.build_past_view(rep_id, as_of)
        access = Access(model, rep_id)
        deals = [deal for deal in self.initiatives_by_time[as_of] if model.can_read_events(access, get_identity(deal))]
        filters = FilterGenerator(rng, OrgModel({deal["id"]: deal for deal in deals}), ["lastActivityAt"])
        times = [deal["updatedAt"] for deal in deals] or [as_of]
        choices = [
            {},
            dict([filters.generate_field_condition("Initiative", "Initiative", ())]),
            {"not": dict([filters.generate_field_condition("Initiative", "Initiative", ())])},
            {"attributes": [filters.generate_attribute_condition()]},
            {"attributes": [{"path": rng.choice(["a", "a.b"]), "isNull": True}]},
            {"updatedAt": {rng.choice(["lt", "eq", "gte"]): rng.choice(times)}},
        ]
        filter = rng.choice(choices)
        matching = [deal for deal in deals if view.matches("Initiative", deal, filter)]
        if rng.draw_bool(0.25):
            bound = rng.choice(times)
            filter = filter | {"stageEnteredAt": {"gte": bound}}
            matching = [
                deal for deal in matching if self.stage_entered_at[get_identity(deal), deal["version"]] >= bound
            ]
        report = QueryGenerator(rng, "Initiative").generate_report()
        report.by = [name for name in report.by if not name.startswith("LAST_ACTIVITY_AT")]
        text = report.text.replace("groups(", "pipeline(asOf: $asOf, filter: $filter, ").replace("records { id }", "")
        query = f"query($asOf: DateTime!, $filter: InitiativeFilter) {{ {text} }}"
        expected = report.compute_groups(view, [model.add_converted_amount(deal) for deal in matching])
        expected = [{name: value for name, value in group.items() if name != "records"} for group in expected]
        assert self.get_client(rep_id)(query, asOf=as_of, filter=filter)["pipeline"] == expected, (
            rep_id,
            as_of,
            filter,
            text,
        )
        self.outcomes["past groups"] += len(expected)

    def record_commit(self, before):
        super().record_commit(before)
        for deal in self.model.get_all("Initiative"):
            key, version = get_identity(deal), deal["version"]
            states = [state for *_, state in self.model.events[key] if state["version"] < version]
            is_same_stage = states and states[-1]["stage"] == deal["stage"]
            entered_at = self.stage_entered_at[key, states[-1]["version"]] if is_same_stage else deal["updatedAt"]
            self.stage_entered_at.setdefault((key, version), entered_at)
