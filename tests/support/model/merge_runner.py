"""A differential runner that merges customers and contacts and undoes that, between other writes."""

import time
from copy import copy
from datetime import UTC, datetime
from unittest.mock import patch

from tests.support.merges import build_merge_mutation
from tests.support.model.history_runner import HistoryRunner
from tests.support.model.merges import MergeModel
from tests.support.model.reference_model import RejectedError
from tests.support.model.reports import Report
from tests.support.model.visibility import RepView


def _build_total_report(grouping):
    return Report("Initiative", [grouping], [], order=None, first=None, measures=["total"], stats_field="probability")


class MergeRunner(HistoryRunner):
    def __init__(self, org, seed):
        super().__init__(org, seed, model_class=MergeModel)

    def pick_live_id(self, type_name):
        return self.rng.choice(self.model.get_all(type_name))["id"]

    def add_referrers(self, count):
        """Create `count` contacts, and as many activities that each refer to a contact."""
        for number in range(count):
            contact = {"id": f"contact:m{number}", "name": "Contact", "customerId": self.pick_live_id("Customer")}
            self.write("rep:admin", [("create", "Contact", {"input": contact})])
            activity = {"id": f"activity:m{number}", "name": "Call", "kind": "CALL"}
            activity |= {"initiativeId": self.pick_live_id("Initiative"), "contactId": self.pick_live_id("Contact")}
            self.write("rep:admin", [("create", "Activity", {"input": activity})])

    def run_step(self):
        steps = [self.merge_random, self.undo_random, self.change_reference] * 2
        self.rng.choice([*steps, self.change_deal, self.change_values, self.toggle_initiative_deletion])()
        time.sleep(0.002)
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        time.sleep(0.002)
        self.record_past_state(now)

    def merge_random(self):
        rng, type_name = self.rng, self.rng.choice(["Customer", "Customer", "Contact"])
        ids = [record["id"] for record in self.model.get_all(type_name)]
        if len(ids) < 3:
            return
        target_id, *source_ids = merged_ids = rng.sample(ids, rng.choice([2, 2, 3]))
        # `tests/api/writes/test_merges.py` lists the cases in which one is an ancestor of another.
        if any(set(merged_ids).intersection(self.model.get_ancestor_ids(id)) for id in merged_ids):
            return
        rep_id = self.pick_caller_id() if rng.draw_bool(0.2) else "rep:admin"
        new_name = rng.choice([None, None, "Merged"])
        variables = {"target": target_id, "sources": source_ids, "input": new_name and {"name": new_name}}
        before, client, mutation = self.model.records, self.get_client(rep_id), build_merge_mutation(type_name)
        try:
            moved_count = self.model.merge(rep_id, target_id, source_ids, new_name)
        except RejectedError as rejection:
            assert client.get_error(mutation, **variables)["code"] in rejection.errors
            return
        for is_dry_run, records in (True, before), (False, self.model.records):
            expected = {"node": {"id": target_id, "version": records[target_id]["version"]}, "movedCount": moved_count}
            assert client(mutation, dryRun=is_dry_run, **variables)["merge"] == expected
        self.record_commit(before)
        self.outcomes["merge"] += 1
        self.outcomes["moved reference"] += moved_count

    def undo_random(self):
        if self.model.merges:
            source_id = self.rng.choice(list(self.model.merges))[0]
            if self.restore_as(self.rng.choice(self.get_caller_ids()), source_id):
                assert self.restore_as("rep:admin", source_id) is None
            self.outcomes["undo"] += 1

    def change_reference(self):
        type_name, target_type = self.rng.choice(
            [("Initiative", "Customer"), ("Contact", "Customer"), ("Activity", "Contact")]
        )
        input = {target_type.lower() + "Id": self.pick_live_id(target_type) if self.rng.draw_bool(0.9) else None}
        self.write("rep:admin", [("update", type_name, {"id": self.pick_live_id(type_name), "input": input})])

    def change_values(self):
        input = {"phone": self.rng.choice(["1", "2", None]), "tags": self.rng.sample(["a", "b", "c"], 2)}
        self.write("rep:admin", [("update", "Customer", {"id": self.pick_live_id("Customer"), "input": input})])

    def toggle_initiative_deletion(self):
        """Delete an initiative or restore one, so that merges also meet trashed referrers."""
        trashed_ids = [key[0] for key in self.model.trash if key[0].startswith("initiative:")]
        if len(trashed_ids) > 1:
            self.restore_as("rep:admin", self.rng.choice(trashed_ids))
        else:
            arguments = {"id": self.pick_live_id("Initiative"), "cascade": True}
            self.write("rep:admin", [("delete", "Initiative", arguments)])

    def compare_customer_totals(self, rep_id):
        view = RepView(self.model, rep_id)
        initiatives = [self.model.add_converted_amount(initiative) for initiative in view.get_all("Initiative")]
        for grouping in "CUSTOMER", "CUSTOMER_ROOT":
            report = _build_total_report(grouping)
            groups = self.get_client(rep_id)(f"{{ initiatives {{ {report.text} }} }}")["initiatives"]["groups"]
            assert groups == report.compute_groups(view, initiatives), (rep_id, grouping)

    def compare_past_customers(self, as_of):
        """Assert that the pipeline at `as_of` has each initiative under the customer that it had then."""
        report = _build_total_report("CUSTOMER")
        initiatives = [self.model.add_converted_amount(initiative) for initiative in self.initiatives_by_time[as_of]]
        expected = report.compute_groups(RepView(self.model, "rep:admin"), initiatives)
        selection = "key count total { amount currency }"
        query = f"query($asOf: DateTime!) {{ pipeline(asOf: $asOf, by: [CUSTOMER]) {{ {selection} }} }}"
        assert self.org.admin(query, asOf=as_of)["pipeline"] == [
            {name: group[name] for name in ("key", "count", "total")} for group in expected
        ]

    def compare_trash(self, rep_id):
        model = copy(self.model)
        if model.records[rep_id]["role"] != "ADMIN":
            model.trash = {key: entry for key, entry in model.trash.items() if key not in model.merges}
        with patch.object(self, "model", model):
            super().compare_trash(rep_id)
