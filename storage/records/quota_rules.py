"""Validation of sales quotas: a quota's range is not reversed, and overlaps no other of its rep."""

from collections.abc import Iterable

from salesgraph.errors import BadInputError
from salesgraph.storage.model.records import Document
from salesgraph.storage.transactions.write_transaction import WriteTransaction

_RANGE_FIELDS = ("repId", "startDate", "endDate")


async def check_quota(
    transaction: WriteTransaction, old_quota: Document | None, quota: Document | None
) -> None:
    """Raise `BadInputError` if the range of `quota` is reversed or overlaps another quota.

    The rep's list and its quotas enter the read set, so concurrent writes cannot both pass.
    """
    if quota is None:
        return
    if old_quota and all(old_quota[name] == quota[name] for name in _RANGE_FIELDS):
        return
    check_range_order(quota)
    for other in await load_rep_quotas(transaction, [quota["repId"]]):
        if other["id"] != quota["id"]:
            # The id of an uncommitted quota may be generated, and so be unknown to the caller.
            is_new = transaction.before.get(other["id"], other) is None
            check_disjoint(quota, other, "an earlier input" if is_new else other["id"])


async def load_rep_quotas(transaction: WriteTransaction, rep_ids: Iterable[str]) -> list[Document]:
    """Return the quotas of `rep_ids`, including the changes of `transaction`."""
    reference = transaction.model.types_by_name["SalesQuota"].references["rep"]
    quota_ids = await transaction.load_referrer_ids(reference, list(rep_ids), unlimited=True)
    await transaction.load(quota_ids)
    return [quota for quota_id in quota_ids if (quota := transaction.records[quota_id])]


def check_range_order(quota: Document) -> None:
    """Raise `BadInputError` if the `endDate` of `quota` precedes its `startDate`."""
    start_date, end_date = quota["startDate"], quota["endDate"]
    if end_date < start_date:
        message = f"The range is reversed: endDate {end_date} is before startDate {start_date}."
        raise BadInputError(message, field="endDate")


def check_disjoint(quota: Document, other: Document, other_label: str) -> None:
    """Raise `BadInputError` if the ranges of `quota` and `other` have a day in common."""
    start_date, end_date = quota["startDate"], quota["endDate"]
    if other["startDate"] <= end_date and start_date <= other["endDate"]:
        raise BadInputError(
            f"The range {start_date} to {end_date} overlaps {other_label}, the quota of "
            f"{other['repId']} from {other['startDate']} to {other['endDate']}. "
            "Both dates are inclusive.",
            field="startDate" if other["startDate"] <= start_date else "endDate",
        )
