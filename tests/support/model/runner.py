"""Runs the same operations on a real org and on the reference model, and asserts that the results match."""

import re
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

from tests.support.model import visibility
from tests.support.model.generators import FilterGenerator, QueryGenerator, RandomSource, WriteGenerator
from tests.support.model.reference_model import OrgModel, RejectedError, to_canonical_json
from tests.support.model.types import (
    COLLABORATOR_FIELDS,
    ENUMS,
    LISTABLE_TYPES,
    RECORD_FIELDS,
    get_item_type,
    get_list_names,
    get_plural_name,
    get_type_key,
)
from tests.support.model.visibility import RepView, build_selection

# Each rep's role and manager.
TEAM = {
    "vp": ("MANAGER", None),
    "lead": ("MANAGER", "rep:vp"),
    "ann": ("REP", "rep:lead"),
    "bob": ("REP", "rep:lead"),
    "cy": ("REP", "rep:vp"),
    "solo": ("REP", None),
}
ALL_RECORDS_QUERY = "{ org %s %s }" % (  # noqa: UP031
    build_selection("Org"),
    " ".join(f"{get_plural_name(name)}(first: 1000) {{ nodes {build_selection(name)} }}" for name in LISTABLE_TYPES),
)
# (parent type, list name) pairs. The parent type is None for a root list.
SHARED_LISTS = [
    (None, get_plural_name(name))
    for name in ["Initiative"] * 3 + ["Project", "Activity", "Rep", *COLLABORATOR_FIELDS] * 2
]
SHARED_LISTS += [("Rep", name) for name in get_list_names("Rep") if name not in ("reports", "customers")]
SHARED_LISTS += [("Org", "initiatives"), ("Customer", "initiatives"), (None, "customers")]
SHARED_LISTS += [("Initiative", name) for name in get_list_names("Initiative")]
TIMESTAMPS_QUERY = "query($ids: [ID!]!) { nodes(ids: $ids) { id createdAt updatedAt ... on Activity { occurredAt } } }"
WRITE_SELECTION = "{ id version createdAt updatedAt }"
LIST_FIELDS = {
    "nodes": "nodes { id }",
    "totalCount": "totalCount",
    "pageInfo": "pageInfo { hasPreviousPage hasNextPage }",
    "ends": "ends: pageInfo { startCursor endCursor }",
    "groups": "%s",
}


class DifferentialRunner:
    def __init__(self, org, seed, servers=(), model_class=OrgModel):
        """Set up the team. Each write uses a random one of `servers`, and each list or search query uses all."""
        self.org, self.rng, self.servers = org, RandomSource(seed), servers or [org.server]
        self.clients = {"rep:admin": org.admin}
        self.outcomes = Counter()
        initial = org.admin(
            "{ org { id name version createdAt updatedAt currency timeZone fiscalYearStart exchangeRates { rate } } "
            "viewer { id name version createdAt updatedAt email role active } }"
        )
        self.model = model_class({record["id"]: record | {"created": -1} for record in initial.values()})
        settings = WriteGenerator(self.rng, self.model, "rep:admin", 0).generate_settings()
        self.write("rep:admin", [("update", "Org", {"input": settings})])
        for key, (role, manager) in TEAM.items():
            rep = {"id": f"rep:{key}", "name": key, "email": f"{key}@example.com", "role": role, "managerId": manager}
            self.write("rep:admin", [("create", "Rep", {"input": rep})])
        writes = WriteGenerator(self.rng, self.model, "rep:admin", 0)
        self.write("rep:admin", [writes.generate_create("PipelineStep", stage=stage) for stage in ENUMS["Stage"]])

    def get_client(self, rep_id, server=None):
        if rep_id not in self.clients:
            self.clients[rep_id] = self.org.client(rep_id)
        return self.clients[rep_id].with_server(server or self.rng.choice(self.servers))

    def get_caller_ids(self):
        return [rep["id"] for rep in self.model.get_all("Rep") if rep["active"]]

    def populate(self, customers, initiatives):
        for type_name in ["Customer"] * customers + ["Initiative"] * initiatives:
            rep_id = self.rng.choice(self.get_caller_ids())
            owner_input = {"ownerId" if type_name == "Customer" else "repId": rep_id}
            writes = WriteGenerator(self.rng, self.model, rep_id, 0)
            self.write(rep_id, [writes.generate_create(type_name, **owner_input)])

    def write_random(self):
        """Send one random operation, or a batch in which each is generated from the state after the previous ones."""
        rep_id = self.rng.choice([*self.get_caller_ids(), "rep:admin", "rep:admin"])
        scratch, operations = OrgModel(self.model.records), []
        for _ in range(self.rng.choice([1, 1, 1, 2, 4])):
            if rep_id in scratch.records:
                operations.append(WriteGenerator(self.rng, scratch, rep_id, 0.15).generate_operation())
                with suppress(RejectedError):
                    scratch.apply(rep_id, operations[-1:])
        self.write(rep_id, operations)

    def write(self, rep_id, operations):
        """Apply `operations` to the server and the model, compare the results, and return the error code or None."""
        before, client = self.model.records, self.get_client(rep_id)
        response = client.post(*_build_mutation(operations)).json()
        context = rep_id, operations, response
        try:
            deleted = self.model.apply(rep_id, operations)
        except RejectedError as rejection:
            assert "errors" in response, (rejection.errors, context)
            error = response["errors"][0]["extensions"]
            expected = {(code, _get_error_field(operations, index, field)) for index, code, field in rejection.errors}
            if "data" in response:
                assert (error["code"], error.get("field")) in expected, (expected, context)
            else:
                # An invalid date or decimal in any operation rejects the request before execution.
                message = response["errors"][0]["message"]
                assert re.search("Expected a (date|decimal).*'(2026-02-30|NaN)'", message), context
            self.outcomes[error["code"]] += 1
            return error["code"]
        assert "errors" not in response, context
        self.record_commit(before)
        caller = self.model.records.get(rep_id)
        visible = RepView(self.model, rep_id).records if caller and caller["active"] else {}
        result = response["data"]["result"]
        results = result.get("results", [result])
        for (verb, _, arguments), deleted_ids, actual in zip(operations, deleted, results, strict=True):
            record = None
            if verb != "delete":
                record = visible.get(arguments["input"].get("id") or arguments.get("id", "org:1"))
            expected_node = record and {name: record[name] for name in WRITE_SELECTION.split()[1:-1]}
            assert actual.get("node") == expected_node, context
            assert sorted(actual.get("deletedIds", [])) == sorted(deleted_ids), context
            self.clients = {id: client for id, client in self.clients.items() if id not in deleted_ids}
            self.outcomes[verb] += 1
        return None

    def record_commit(self, before):
        """Copy the server's timestamps into the records changed since `before`. The others must keep theirs."""
        records = self.model.records
        changed = [id for id, record in records.items() if record is not before.get(id)]
        for times in self.org.admin(TIMESTAMPS_QUERY, ids=changed)["nodes"]:
            record = records[times["id"]]
            assert times["createdAt"] == record.get("createdAt", times["updatedAt"])
            assert times["updatedAt"] >= record.get("updatedAt", "")
            if "occurredAt" in record:
                del times["occurredAt"]
            elif "occurredAt" in times:
                assert times["createdAt"] <= times["occurredAt"] <= datetime.now(UTC).isoformat()[:23] + "Z"
            records[times["id"]] = record | times

    def compare_all_records(self, rep_id):
        view, client = RepView(self.model, rep_id), self.get_client(rep_id)
        data = client(ALL_RECORDS_QUERY)
        assert data["org"] == view.serialize("Org", view.records["org:1"])
        for name in LISTABLE_TYPES:
            expected = [to_canonical_json(view.serialize(name, record)) for record in view.get_all(name)]
            assert list(map(to_canonical_json, data[get_plural_name(name)]["nodes"])) == expected, rep_id
        ids = list(self.model.records)
        nodes = client("query($ids: [ID!]!) { nodes(ids: $ids) { id } }", ids=ids)["nodes"]
        assert nodes == [{"id": id} if id in view.records else None for id in ids]

    def compare_search(self):
        rng, rep_id = self.rng, self.rng.choice(self.get_caller_ids())
        text = FilterGenerator(rng, self.model).generate_search_text()
        types = rng.sample(list(RECORD_FIELDS), rng.choice([4, len(RECORD_FIELDS)]))
        query = """query($text: String!, $types: [RecordType!]) {
            all: search(text: $text, types: $types, first: 1000) { id }
            best: search(text: $text, types: $types, first: 3) { id }
        }"""
        view = RepView(self.model, rep_id)
        expected = sorted(view.search(text, types))
        self.outcomes["search with shared records"] += view.has_shared(expected)
        for server in self.servers:
            data = self.get_client(rep_id, server)(
                query, text=text, types=[visibility.to_enum_name([get_type_key(name)]) for name in types]
            )
            assert sorted(node["id"] for node in data["all"]) == expected, (rep_id, text, types)
            assert data["best"] == data["all"][:3]

    def compare_lists(self, query_count=4, shared=False):
        """Fetch cursors for one sort order, optionally write, then compare `query_count` queries that use them.

        With `shared`, query only lists of shareable records, and not as the first admin, who sees everything.
        """
        rng = self.rng
        parent_type = rng.choice([None] * 5 + ["Org", "Rep", "Rep", "Rep", "Customer", "Initiative", "Project", "Team"])
        if shared:
            parent_type, name = rng.choice(SHARED_LISTS)
            type_name = get_item_type(name)
        elif parent_type:
            name = rng.choice(get_list_names(parent_type))
            type_name = get_item_type(name)
        else:
            type_name = rng.choice([*LISTABLE_TYPES, "Initiative", "Initiative", "Project", "Contact"])
            name = get_plural_name(type_name)
        order = QueryGenerator(rng, type_name).generate_order()
        cursors = self._fetch_cursors(type_name, order)
        for _ in range(rng.choice([0, 0, 3])):
            self.write_random()
        current_cursors = {record["id"]: cursor for cursor, record in self._fetch_cursors(type_name, order).items()}
        for _ in range(query_count):
            callers = [*self.get_caller_ids(), "rep:admin", "rep:admin"]
            if shared:
                callers = [rep_id for rep_id in callers if rep_id != "rep:admin"]
            list_query = _ListQuery(self, rng.choice(callers), parent_type, name, type_name, order)
            list_query.compare_window(cursors, current_cursors)
        list_query.compare_pagination()

    def _fetch_cursors(self, type_name, order):
        listing = f"{get_plural_name(type_name)}({visibility.format_order_arguments(order)}, first: 1000)"
        query = f"{{ list: {listing} {{ edges {{ cursor node {{ id }} }} }} }}"
        # The view adds the derived fields, which a cursor also captures.
        records = RepView(self.model, "rep:admin").records
        return {
            edge["cursor"]: self.model.add_converted_amount(records[edge["node"]["id"]])
            for edge in self.get_client("rep:admin")(query)["list"]["edges"]
        }


class _ListQuery:
    """One caller's filter on a root list, or on the lists of a few parents."""

    def __init__(self, runner, rep_id, parent_type, name, type_name, order):
        rng = runner.rng
        self.runner, self.parent_type, self.name = runner, parent_type, name
        self.type_name, self.order = type_name, order
        self.rep_id = rep_id
        self.view = view = RepView(runner.model, self.rep_id)
        parents = [record["id"] for record in view.get_all(parent_type)]
        # Use the parents with the longest lists in a sample, since most lists are empty.
        parents = rng.sample(parents, min(len(parents), 8))
        self.parents = sorted(parents, key=lambda id: -len(view.get_list(id, name)))[:3]
        lists = [view.get_list(id, name) for id in self.parents] if parent_type else [view.get_all(type_name)]
        filters, is_unfiltered = FilterGenerator(rng, runner.model), rng.draw_bool(0.15)
        paths = [visibility.get_order_options(type_name)[term][0] for term in order if isinstance(term, str)]
        ordered_by = [path for path in paths if "converted" not in path]
        # Retry, since most filters match everything or nothing and so detect few bugs.
        for _ in range(rng.choice([1, 5, 5])):
            self.filter = {} if is_unfiltered else filters.generate_filter(type_name)
            if ordered_by and not is_unfiltered and rng.draw_bool(0.25):
                self.filter.update([filters.generate_field_condition(type_name, type_name, (), ordered_by[0])])
            self.lists = [view.filter_and_sort(type_name, records, self.filter, order) for records in lists]
            if 0 < sum(map(len, self.lists)) < sum(map(len, lists)):
                runner.outcomes["selective filter"] += 1
                break
        matched_ids = [record["id"] for records in self.lists for record in records]
        runner.outcomes["list with shared records"] += view.has_shared(matched_ids)

    def fetch(self, server, fields, **window):
        arguments = "filter: $filter, first: $first, last: $last, after: $after, before: $before"
        body = f"list: {self.name}({arguments}, {visibility.format_order_arguments(self.order)}) {{ {fields} }}"
        if self.parent_type:
            body = f"nodes(ids: {to_canonical_json(self.parents)}) {{ ... on {self.parent_type} {{ {body} }} }}"
        declarations = f"$filter: {self.type_name}Filter"
        query = f"query({declarations}, $first: Int, $last: Int, $after: String, $before: String) {{ {body} }}"
        variables = {"filter": self.filter, **window}
        self.description = f"{self.rep_id} on {server.settings}: {query} {to_canonical_json(variables)}"
        data = self.runner.get_client(self.rep_id, server)(query, **variables)
        return [node["list"] for node in data.get("nodes", [data])]

    def compare_window(self, cursors, current_cursors):
        rng = self.runner.rng
        size = {rng.choice(["first", "last"]): rng.choice([0, 1, 1, 2, 3, 5, 20, 1000])}
        bounds = {bound: rng.choice(list(cursors)) for bound in ("after", "before") if cursors and rng.draw_bool(0.4)}
        report = QueryGenerator(rng, self.type_name).generate_report()
        selected = rng.sample(list(LIST_FIELDS), rng.randint(1, 4)) if rng.draw_bool(0.6) else ["nodes", "pageInfo"]
        compare = visibility.build_comparator(self.type_name, self.order)
        bound_records = {bound: cursors[cursor] for bound, cursor in bounds.items()}
        expected = []
        for records in self.lists:
            page, flags = visibility.paginate(records, compare, **size, **bound_records)
            page_cursors = [current_cursors[record["id"]] for record in page] or [None]
            values = {
                "nodes": [{"id": record["id"]} for record in page],
                "totalCount": len(records),
                "pageInfo": flags,
                "ends": {"startCursor": page_cursors[0], "endCursor": page_cursors[-1]},
                "groups": report.compute_groups(self.view, records),
            }
            expected.append({name: values[name] for name in selected})
        fields = " ".join(map(LIST_FIELDS.get, selected)).replace("%s", report.text)
        for server in self.runner.servers:
            assert self.fetch(server, fields, **size, **bounds) == expected, self.description

    def compare_pagination(self):
        """Page through the first list as a client would, fetching each page from a random server."""
        rng = self.runner.rng
        expected = [record["id"] for records in self.lists[:1] for record in records]
        size_argument, cursor_argument, has_more_field, cursor_field = rng.choice(
            [("first", "after", "hasNextPage", "endCursor"), ("last", "before", "hasPreviousPage", "startCursor")]
        )
        actual, window = [], {size_argument: len(expected) // 4 + 1}
        while self.lists:
            fields = f"nodes {{ id }} pageInfo {{ {has_more_field} {cursor_field} }}"
            page = self.fetch(rng.choice(self.runner.servers), fields, **window)[0]
            ids = [node["id"] for node in page["nodes"]]
            actual = actual + ids if size_argument == "first" else ids + actual
            assert page["pageInfo"][has_more_field] == (len(actual) < len(expected)), self.description
            if not (ids and page["pageInfo"][has_more_field]):
                break
            window[cursor_argument] = page["pageInfo"][cursor_field]
        assert actual == expected, self.description


def _build_mutation(operations):
    """Return the query and variables: a dedicated mutation for one operation, `applyBatch` for several."""
    if len(operations) > 1:
        fields = f"results {{ node {WRITE_SELECTION} deletedIds }}"
        batch = [{verb + type_name: arguments} for verb, type_name, arguments in operations]
        query = f"mutation($all: [Operation!]!) {{ result: applyBatch(operations: $all) {{ {fields} }} }}"
        return query, {"all": batch}
    ((verb, type_name, arguments),) = operations
    types = {"id": "ID!", "input": f"{type_name}{verb.title()}!", "cascade": "Boolean!", "expectedVersion": "Int"}
    declarations = ", ".join(f"${name}: {types[name]}" for name in arguments)
    arguments_text = ", ".join(f"{name}: ${name}" for name in arguments)
    fields = "deletedIds" if verb == "delete" else f"node: {get_type_key(type_name)} {WRITE_SELECTION}"
    return f"mutation({declarations}) {{ result: {verb}{type_name}({arguments_text}) {{ {fields} }} }}", arguments


def _get_error_field(operations, index, field):
    if len(operations) == 1 or index is None:
        return field
    verb, type_name, _ = operations[index]
    return f"operations.{index}.{verb}{type_name}" + (f".input.{field}" if field else "")
