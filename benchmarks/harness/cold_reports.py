"""The reports of cold_reports.json, and the comparison of their GraphQL and SQL results."""

import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

type Rows = list[tuple[Any, ...]]


class Report(NamedTuple):
    graphql: str
    sql: list[str]


REPORTS = {
    name: Report(**fields)
    for name, fields in json.loads(Path(__file__).with_suffix(".json").read_bytes()).items()
}


def normalize_graphql_result(name: str, data: dict[str, Any]) -> list[Rows]:
    """Return the comparable rows of the report `name`, one list for each of its SQL statements."""
    results: list[Rows] = []
    for field_name, connection in data.items():
        if "groups" in connection:
            rows = []
            for group in connection["groups"]:
                sums = group["sum"] if field_name == "initiatives" else []
                amounts = (Decimal(total["amount"]) for total in sums)
                rows.append((*group["key"], group["count"], *amounts))
            results.append(sorted(rows))
        else:
            results.append([(connection["totalCount"],)])
            if len(REPORTS[name].sql) > 1:
                results.append([tuple(node.values()) for node in connection["nodes"]])
    return results


def normalize_sql_result(name: str, results: list[Rows]) -> list[Rows]:
    """Convert the rows of each SQL statement to the format of `normalize_graphql_result`."""
    match name:
        case "Report":
            # The SQL sums the resources' `quantity` and the GraphQL their `cost`.
            initiative_rows, resource_rows = results
            return [sorted(initiative_rows), sorted(row[:-1] for row in resource_rows)]
        case "Due":
            week_rows, month_rows = results
            return [format_periods(week_rows, "%G-W%V"), format_periods(month_rows, "%Y-%m")]
    return results


def format_periods(rows: list[tuple[datetime, str, int]], date_format: str) -> Rows:
    return sorted((start.strftime(date_format), status, count) for start, status, count in rows)
