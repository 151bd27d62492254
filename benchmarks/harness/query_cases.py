"""The queries of the `queries` scenario, and updates that invalidate their cached inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.harness.dataset import RESOURCE_KINDS, STAGES, STATUSES, TITLES

# DEEP_ORG contains every record type. FLAT_ORG has many deals and contacts, and no projects.
DEEP_ORG = "deep"
FLAT_ORG = "flat"

# Per record type, a function that returns the nth update's input. Consecutive inputs differ.
UPDATE_INPUT_FACTORIES: dict[str, Callable[[int], dict[str, Any]]] = {
    "contact": lambda n: {"name": f"Ana Abe {n}"},
    "initiative": lambda n: {"stage": STAGES[n % 5], "value": {"amount": f"{n}.25"}},
    "project": lambda n: {"name": f"Alder {n}", "budget": {"amount": f"{85_000 + n}.25"}},
    "team": lambda n: {"name": f"Cedar team {n}"},
    "member": lambda n: {"name": f"Ana {n}", "email": f"a{n}@example.com", "title": TITLES[n % 5]},
    "milestone": lambda n: {"status": STATUSES[n % 4], "dueDate": f"2026-06-{1 + n % 28:02}"},
    "deliverable": lambda n: {"status": STATUSES[n % 4]},
    "resource": lambda n: {"kind": RESOURCE_KINDS[n % 4], "cost": {"amount": f"{n}.25"}},
}


class QueryCase(NamedTuple):
    name: str
    # The record types that the query lists. The update targets a record of the first type.
    record_types: list[str]
    selection: str
    org: str = DEEP_ORG


def select_page(connection: str) -> str:
    return f"{connection} {{ totalCount nodes {{ id name }} }}"


def select_groups(
    connection: str, arguments: str, fields: str = "count sum { amount currency }"
) -> str:
    return f"{connection} {{ groups({arguments}) {{ key {fields} }} }}"


def add_aliases(fields: list[str]) -> str:
    return " ".join(f"tile{index}: {field}" for index, field in enumerate(fields))


OPEN_STATUS_FILTER = "status: {in: [PLANNED, ACTIVE]}"
WON_INITIATIVES = "initiatives(filter: {stage: {eq: WON}})"
OPEN_INITIATIVES = "initiatives(filter: {stage: {nin: [WON, LOST]}})"
TOTAL_SELECTION = "total { amount currency }"
DASHBOARD_TILES = [
    select_groups(OPEN_INITIATIVES, "by: [STAGE]"),
    select_groups(OPEN_INITIATIVES, "by: [REP, STAGE]"),
    select_groups(OPEN_INITIATIVES, "by: [DUE_DATE_FISCAL_QUARTER]", TOTAL_SELECTION),
    select_groups("initiatives(filter: {stage: {in: [WON, LOST]}})", "by: [REP, STAGE]", "count"),
    select_groups(WON_INITIATIVES, "by: [REP]", "avg { amount } min { amount } max { amount }"),
    select_groups(WON_INITIATIVES, "by: [REP]", 'stats(field: "daysToClose") { avg max }'),
    select_groups(WON_INITIATIVES, "by: [CLOSE_DATE_MONTH]"),
    select_groups(WON_INITIATIVES, "by: [CUSTOMER_INDUSTRY]"),
    select_groups(WON_INITIATIVES, 'by: [], byAttributes: ["product"]'),
    select_groups(
        WON_INITIATIVES,
        "by: [CUSTOMER], orderBy: TOTAL_DESC, first: 10",
        f"records {{ name }} {TOTAL_SELECTION}",
    ),
    select_groups("initiatives", "by: [TAGS]"),
    select_page("initiatives(first: 10, orderBy: [VALUE_CONVERTED_DESC])"),
]

QUERY_CASES = [
    QueryCase(
        "Members: one by email",
        ["member"],
        select_page('members(filter: {email: {eq: "u5000@example.com"}})'),
    ),
    QueryCase(
        "Members by name substring",
        ["member"],
        select_page('members(filter: {name: {contains: "muller"}})'),
    ),
    QueryCase("Members in order of name", ["member"], select_page("members(orderBy: [NAME_ASC])")),
    QueryCase(
        "Members by title, in order of email",
        ["member"],
        select_page('members(filter: {title: {eq: "Lead"}}, orderBy: [EMAIL_DESC])'),
    ),
    QueryCase(
        "Members counted by title", ["member"], select_groups("members", "by: [TITLE]", "count")
    ),
    QueryCase("Teams by name", ["team"], select_page('teams(filter: {name: {eq: "Cedar team"}})')),
    QueryCase("Teams in order of name", ["team"], select_page("teams(orderBy: [NAME_DESC])")),
    QueryCase(
        "Teams with no members",
        ["member", "team"],
        select_page("teams(filter: {members: {none: {}}})"),
    ),
    QueryCase("Resource cost by kind", ["resource"], select_groups("resources", "by: [KIND]")),
    QueryCase(
        "Resource cost by rep",
        ["resource", "project", "initiative"],
        select_groups("resources", "by: [INITIATIVE_REP]"),
    ),
    QueryCase(
        "Resources, most expensive first",
        ["resource"],
        select_page("resources(orderBy: [COST_AMOUNT_DESC])"),
    ),
    QueryCase(
        "Milestones by status, and by month due",
        ["milestone"],
        add_aliases(
            [
                select_groups("milestones", f"by: [{dimension}]", "count")
                for dimension in ("STATUS", "DUE_DATE_MONTH")
            ]
        ),
    ),
    QueryCase(
        "Open milestones due by mid-year, latest first",
        ["milestone"],
        select_page(
            f'milestones(filter: {{{OPEN_STATUS_FILTER}, dueDate: {{lt: "2026-07-01"}}}},'
            " orderBy: [DUE_DATE_DESC])"
        ),
    ),
    QueryCase(
        "Deliverables that are not done",
        ["deliverable"],
        select_page("deliverables(filter: {status: {neq: DONE}})"),
    ),
    QueryCase(
        "Deliverables by week due and status",
        ["deliverable"],
        select_groups("deliverables", "by: [DUE_DATE_WEEK, STATUS]", "count"),
    ),
    QueryCase(
        "Projects by budget, in order of name",
        ["project"],
        select_page('projects(filter: {budget: {amount: {gte: "80000"}}}, orderBy: [NAME_ASC])'),
    ),
    QueryCase(
        "Projects of won initiatives",
        ["initiative", "project"],
        select_page("projects(filter: {initiative: {stage: {eq: WON}}})"),
    ),
    QueryCase(
        "Projects with an overdue milestone",
        ["milestone", "project"],
        select_page(
            f"projects(filter: {{milestones: {{some: {{{OPEN_STATUS_FILTER},"
            ' dueDate: {lt: "2026-04-01"}}}})'
        ),
    ),
    QueryCase(
        "Pipeline by rep and stage",
        ["initiative"],
        select_groups("initiatives", "by: [REP, STAGE]", "count sum { amount } avg { amount }"),
    ),
    QueryCase(
        "Deals by tag or stage, largest first",
        ["initiative"],
        select_page(
            'initiatives(filter: {or: [{tags: {has: "upsell"}}, {stage: {eq: WON}}]},'
            " orderBy: [VALUE_AMOUNT_DESC])"
        ),
        FLAT_ORG,
    ),
    QueryCase(
        "A dashboard of twelve tiles",
        ["initiative", "customer"],
        add_aliases(DASHBOARD_TILES),
        FLAT_ORG,
    ),
    *(
        QueryCase(
            f"Top ten accounts by {label}",
            ["initiative", "customer"],
            select_groups(
                "initiatives",
                f"by: [{dimension}], orderBy: TOTAL_DESC, first: 10",
                f"records {{ name }} {TOTAL_SELECTION}",
            ),
            FLAT_ORG,
        )
        for label, dimension in [("customer", "CUSTOMER"), ("parent company", "CUSTOMER_ROOT")]
    ),
    QueryCase(
        "Search for one letter",
        ["contact", "customer", "initiative"],
        'search(text: "a", first: 20) { id name }',
        FLAT_ORG,
    ),
    QueryCase(
        "Search for two words",
        ["contact", "customer", "initiative"],
        'search(text: "ana ab", first: 20) { id name }',
        FLAT_ORG,
    ),
    QueryCase(
        "Contacts by customer's industry",
        ["contact", "customer"],
        select_groups("contacts", "by: [CUSTOMER_INDUSTRY]", "count"),
        FLAT_ORG,
    ),
]
