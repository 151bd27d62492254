"""Reads aliases, through which the id of a merged record resolves to the merge's target.

An alias identifies its target by id and creation sequence number, so a record that reuses the id is
never a target. Chains are followed on read, so that each merge can be undone on its own. The
catalog lists the types that have had an alias, and no alias key is read for any other type.
`records/aliases.py` writes aliases.
"""

from collections.abc import Iterable, Sequence

import msgspec

from salesgraph.storage.cache.readers import Reader
from salesgraph.storage.model import keys
from salesgraph.storage.model.records import Record
from salesgraph.storage.model.sort_keys import fold_case
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.catalog import get_catalog_reader
from salesgraph.storage.transactions.read_transaction import ReadTransaction

MERGEABLE_TYPE_KEYS = ("customer", "contact")
# The fields by which a feed matches a row that has no id.
MATCH_FIELDS = ("name", "email")
# The prefix of the catalog field that is set once a type has had an alias.
CATALOG_PREFIX = "aliases:"


class Alias(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The identifying values of a merge's source, and its target. It is stored as one hash."""

    id: str
    seq: int
    target_id: str
    target_seq: int
    name: str
    external_id: str | None = None
    email: str | None = None


ALIAS_READER = Reader("hash", Alias | None)


def get_match_key(record_type: RecordType, field_name: str, value: str) -> str:
    """Return the key of the list of aliases whose `field_name` is `value`, ignoring case."""
    return keys.get_alias_list_key(record_type, field_name, fold_case(value))


async def has_aliases(snapshot: ReadTransaction, record_type: RecordType) -> bool:
    """Return False only if `record_type` has no alias. This reads only the resident catalog."""
    if record_type.key not in MERGEABLE_TYPE_KEYS:
        return False
    (catalog,) = snapshot.get_cached([keys.CATALOG]) or [
        await snapshot.load_resident(get_catalog_reader(snapshot.model), keys.CATALOG)
    ]
    return CATALOG_PREFIX + record_type.key in catalog.stored


async def load_aliases(snapshot: ReadTransaction, ids: Iterable[str | None]) -> dict[str, Alias]:
    """Return the alias of each of `ids` that has one. Malformed ids are ignored."""
    ids_by_type: dict[RecordType, list[str]] = {}
    for record_id in ids:
        if record_id and (record_type := snapshot.model.find_type(record_id)):
            ids_by_type.setdefault(record_type, []).append(record_id)
    alias_keys: list[str] = []
    for record_type, type_ids in ids_by_type.items():
        if await has_aliases(snapshot, record_type):
            alias_keys += map(keys.get_alias_key, type_ids)
    if not alias_keys:
        return {}
    return {alias.id: alias for alias in await snapshot.load(ALIAS_READER, alias_keys) if alias}


async def load_listed_aliases(
    snapshot: ReadTransaction, list_keys: Sequence[str]
) -> list[list[Alias]]:
    """Return the aliases in each of the alias lists `list_keys`."""
    id_lists = await loading.load_list_ids(snapshot, list_keys)
    aliases = await load_aliases(snapshot, [source_id for ids in id_lists for source_id in ids])
    return [[aliases[source_id] for source_id in ids if source_id in aliases] for ids in id_lists]


async def find_aliases_by_value(
    snapshot: ReadTransaction, record_type: RecordType, field_name: str, values: Sequence[str]
) -> list[list[Alias]]:
    """Return the aliases whose `field_name`, one of `MATCH_FIELDS`, is each of `values`."""
    if not (values and await has_aliases(snapshot, record_type)):
        return [[] for _ in values]
    list_keys = [get_match_key(record_type, field_name, value) for value in values]
    return await load_listed_aliases(snapshot, list_keys)


async def resolve_aliases(
    snapshot: ReadTransaction, ids: Iterable[str | None]
) -> dict[str, Record]:
    """Return the live record at the end of the alias chain of each of `ids` that has one."""
    targets: dict[str, Record] = {}
    pending = await load_aliases(snapshot, ids)
    visited: set[tuple[str, str]] = set()
    while pending:
        target_ids = [alias.target_id for alias in pending.values()]
        records = await loading.load_mixed_records(snapshot, target_ids)
        next_aliases = await load_aliases(
            snapshot, [target_id for target_id, record in zip(target_ids, records) if not record]
        )
        # A stale snapshot can contain a cycle.
        visited.update((source_id, alias.id) for source_id, alias in pending.items())
        unresolved = {}
        for (source_id, alias), record in zip(pending.items(), records):
            next_alias = next_aliases.get(alias.target_id)
            if record and record.seq == alias.target_seq:
                targets[source_id] = record
            elif (
                next_alias
                and next_alias.seq == alias.target_seq
                and (source_id, next_alias.id) not in visited
            ):
                unresolved[source_id] = next_alias
        pending = unresolved
    return targets
