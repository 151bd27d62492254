"""Record lookup by the normalized value of a non-unique field, such as `name`."""

from collections import defaultdict
from collections.abc import Hashable

from salesgraph.errors import BadInputError, quote_value
from salesgraph.ingest.matching.match_keys import normalize_match_value
from salesgraph.storage.access.reps import load_full_access
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.types import RecordType, Reference
from salesgraph.storage.query import result_sets
from salesgraph.storage.query.expressions import StoredField
from salesgraph.storage.query.filters.tree import build_folded_text_filter
from salesgraph.storage.query.list_query import ListQuery
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.batching import exclude_shared_reads
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# The maximum number of record ids in the error for an ambiguous match.
MAX_LISTED_IDS = 3

# Record ids in creation order, by normalized field value.
type IdsByValue = dict[Hashable, list[str]]


async def find_ids_by_value(
    transaction: WriteTransaction, record_type: RecordType, field: str, values: list[str]
) -> IdsByValue:
    """Return the ids of the records whose `field` is in `values`, using a single query.

    The result may also have entries for values that differ from one of `values` in accents.
    """
    if not values:
        return {}
    expression = StoredField.from_field_path(record_type.field_paths[field])
    query = ListQuery(record_type, build_folded_text_filter(expression, values))
    snapshot = transaction.snapshot
    with exclude_shared_reads(snapshot.usage):
        access = await load_full_access(snapshot, record_type)
        partitions = access.get_partitions(record_type)
        (result_set,) = await result_sets.load_partition_result_sets(
            snapshot, access, query, [partitions]
        )
        record_ids = await result_sets.load_all_ids(result_set)
    records = await loading.load_records(snapshot, record_type, record_ids)
    return _group_ids_by_value(record_type, field, records)


async def find_child_ids_by_name(
    transaction: WriteTransaction, parent: Reference, parent_ids: list[str]
) -> IdsByValue:
    """Return the ids of the children of `parent_ids`, by name.

    This replaces a query by name, because names repeat across parents and most child types have no
    name index.
    """
    with exclude_shared_reads(transaction.snapshot.usage):
        child_ids = await transaction.load_referrer_ids(parent, parent_ids, unlimited=True)
        children = await loading.load_records(transaction.snapshot, parent.source, child_ids)
    return _group_ids_by_value(parent.source, "name", children)


def _group_ids_by_value(record_type: RecordType, field: str, records: list[Record]) -> IdsByValue:
    get_value = record_type.fields[field].get
    ids_by_value: defaultdict[Hashable, list[str]] = defaultdict(list)
    for record in sorted(records, key=lambda record: record.seq):
        ids_by_value[normalize_match_value(field, get_value(record) or "")].append(record.id)
    return dict(ids_by_value)


def build_ambiguous_match_error(
    record_type: RecordType, field: str, value: str, ids: list[str]
) -> BadInputError:
    listed_ids = ", ".join(ids[:MAX_LISTED_IDS])
    if len(ids) > MAX_LISTED_IDS:
        listed_ids += ", ..."
    return BadInputError(
        f"{len(ids)} {record_type.plural} have the {field} {quote_value(value)} ({listed_ids}). "
        "Add an id column to choose one."
    )
