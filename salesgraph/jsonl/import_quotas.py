"""Validates the ranges of an import file's sales quotas before anything is written."""

from operator import itemgetter

from salesgraph.errors import BadInputError
from salesgraph.storage.model.access_policy import OPERATOR
from salesgraph.storage.model.records import Document
from salesgraph.storage.records import quota_rules
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction
from salesgraph.transfer.batches import split_into_batches

QUOTAS_PER_READ = 500


async def find_range_errors(snapshot: ReadTransaction, quotas: list[Document]) -> dict[str, str]:
    """Return the error message, by id, of each of `quotas` that is reversed or overlaps another.

    A quota whose id exists in the org is ignored, because an import does not write it.
    """
    errors_by_id = {}
    new_quotas = {}
    stored_quotas = {}
    seen_rep_ids: set[str] = set()
    for batch in split_into_batches(quotas, QUOTAS_PER_READ):
        transaction = WriteTransaction(snapshot.begin_scan(), OPERATOR)
        await transaction.load(quota["id"] for quota in batch)
        rep_ids = {quota["repId"] for quota in batch} - seen_rep_ids
        seen_rep_ids |= rep_ids
        for quota in await quota_rules.load_rep_quotas(transaction, rep_ids):
            stored_quotas[quota["id"]] = quota
        for quota in batch:
            if transaction.records[quota["id"]] is None:
                try:
                    quota_rules.check_range_order(quota)
                    new_quotas[quota["id"]] = quota
                except BadInputError as error:
                    errors_by_id[quota["id"]] = str(error)
    # In this order, a quota that overlaps any earlier one of its rep overlaps the last to end.
    last_to_end_by_rep: dict[str, Document] = {}
    for quota in sorted((stored_quotas | new_quotas).values(), key=itemgetter("startDate")):
        previous = last_to_end_by_rep.setdefault(quota["repId"], quota)
        new_quota, other = (quota, previous) if quota["id"] in new_quotas else (previous, quota)
        if previous is not quota and new_quota["id"] in new_quotas:
            try:
                quota_rules.check_disjoint(new_quota, other, other["id"])
            except BadInputError as error:
                errors_by_id[new_quota["id"]] = str(error)
        last_to_end_by_rep[quota["repId"]] = max(previous, quota, key=itemgetter("endDate"))
    return errors_by_id
