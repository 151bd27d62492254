"""Stores and removes the aliases that a merge leaves. `transactions/alias_lookups.py` reads them.

An alias is one hash, from which its list entries are derived. The source's entry in the unique
index of `externalId` outlives the source, so it reserves that value and leads to the alias.
"""

from collections.abc import Iterable

import msgspec

from salesgraph.errors import AlreadyExistsError
from salesgraph.storage.cache import readers
from salesgraph.storage.model import indexes, keys
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import alias_lookups
from salesgraph.storage.transactions.alias_lookups import Alias
from salesgraph.storage.transactions.catalog import load_catalog
from salesgraph.storage.transactions.write_transaction import StoredData, WriteTransaction


async def add_aliases(transaction: WriteTransaction, source: Document, target_id: str) -> None:
    """Make the id and `externalId` of `source`, which `transaction` deletes, resolve to a target.

    The record `target_id` must be live.
    """
    record_type = transaction.model.get_type(source["id"])
    target = await transaction.get(target_id)
    assert target is not None
    external_id = source.get("externalId")
    if external_id:
        field = record_type.fields["externalId"]
        owner_id = await transaction.get_unique_value_owner(record_type, field, external_id)
        if owner_id not in (None, source["id"]):
            # The merge has assigned it to the target.
            external_id = None
    alias = Alias(
        source["id"],
        source["seq"],
        target_id,
        target["seq"],
        source["name"],
        external_id,
        source.get("email"),
    )
    add_alias_contents(transaction.new, transaction.model, alias)
    await enable_lookups(transaction, record_type)


async def enable_lookups(transaction: WriteTransaction, record_type: RecordType) -> None:
    """Record in the catalog that `record_type` has aliases."""
    catalog = await load_catalog(transaction.snapshot)
    flag = alias_lookups.CATALOG_PREFIX + record_type.key
    if flag not in (transaction.catalog or catalog).stored:
        transaction.apply_catalog_changes(catalog, {flag: "1"})


async def remove_aliases(transaction: WriteTransaction, source: Document) -> None:
    """Remove the alias of `source`, which `transaction` restores, if it has one."""
    await delete_aliases(transaction, await load_own_aliases(transaction, [source]))


async def remove_incoming_aliases(transaction: WriteTransaction, targets: list[Document]) -> None:
    """Remove the aliases that lead to `targets`, which `transaction` purges from the trash.

    A target that was itself merged keeps them, because the chain continues through its alias.
    """
    merged_keys = {(alias.id, alias.seq) for alias in await load_own_aliases(transaction, targets)}
    targets = [target for target in targets if (target["id"], target["seq"]) not in merged_keys]
    await delete_aliases(transaction, await load_incoming_aliases(transaction, targets))


async def load_own_aliases(transaction: WriteTransaction, sources: list[Document]) -> list[Alias]:
    """Return the aliases of `sources`, but not those of other records that have their ids."""
    ids = [source["id"] for source in sources]
    aliases = await alias_lookups.load_aliases(transaction.snapshot, ids)
    return [
        alias
        for source in sources
        if (alias := aliases.get(source["id"])) and alias.seq == source["seq"]
    ]


async def load_incoming_aliases(
    transaction: WriteTransaction, targets: Iterable[Document]
) -> list[Alias]:
    """Return the aliases of the records that were merged into `targets`, transitively."""
    snapshot = transaction.snapshot
    get_type = transaction.model.get_type
    target_keys = [
        (target["id"], target["seq"])
        for target in targets
        if await alias_lookups.has_aliases(snapshot, get_type(target["id"]))
    ]
    aliases: dict[str, Alias] = {}
    while target_keys:
        list_keys = [keys.get_incoming_aliases_key(*target_key) for target_key in target_keys]
        added = {
            alias.id: alias
            for listed in await alias_lookups.load_listed_aliases(snapshot, list_keys)
            for alias in listed
            if alias.id not in aliases
        }
        aliases |= added
        target_keys = [(alias.id, alias.seq) for alias in added.values()]
    return list(aliases.values())


async def delete_aliases(transaction: WriteTransaction, aliases: Iterable[Alias]) -> None:
    """Delete `aliases` and their entries, except for a unique entry that another record owns."""
    contents = StoredData()
    for alias in aliases:
        add_alias_contents(contents, transaction.model, alias)
    unique_keys = [key for key, (_, reader) in contents.hashes.items() if reader is readers.FIELDS]
    stored_entries = await transaction.snapshot.load(readers.FIELDS, unique_keys)
    for key, stored_entry in zip(unique_keys, stored_entries):
        if stored_entry != contents.hashes[key][0]:
            del contents.hashes[key]
    transaction.old.hashes |= contents.hashes
    transaction.old.entries += contents.entries


def add_alias_contents(contents: StoredData, model: Model, alias: Alias) -> None:
    """Add the hash, the unique entry and the list entries of `alias` to `contents`."""
    record_type = model.get_type(alias.id)
    fields = {name: str(value) for name, value in msgspec.to_builtins(alias).items()}
    contents.hashes[keys.get_alias_key(alias.id)] = fields, alias_lookups.ALIAS_READER
    if alias.external_id:
        field = record_type.fields["externalId"]
        unique_key = keys.get_unique_key(record_type, field, alias.external_id)
        contents.hashes[unique_key] = {"id": alias.id}, readers.FIELDS
    list_keys = [
        keys.get_alias_list_key(record_type),
        keys.get_incoming_aliases_key(alias.target_id, alias.target_seq),
        *(
            alias_lookups.get_match_key(record_type, name, fields[name])
            for name in alias_lookups.MATCH_FIELDS
            if name in fields
        ),
    ]
    member = keys.encode_member(alias.seq, alias.id)
    contents.entries += [(indexes.SORTED, key, member) for key in list_keys]


def build_source_stub(alias: Alias) -> Document:
    """Return the identifiers of the source of `alias`, whose trash entry may have expired."""
    stub = {"id": alias.id, "seq": alias.seq, "version": 1}
    return stub | {"externalId": alias.external_id} if alias.external_id else stub


async def find_target_id(
    transaction: WriteTransaction, record_type: RecordType, record_id: str
) -> str | None:
    """Return the id of the live target of `record_id`, or None unless `record_id` is an alias."""
    if transaction.model.find_type(record_id) is not record_type:
        return None
    targets = await alias_lookups.resolve_aliases(transaction.snapshot, [record_id])
    if record_id not in targets:
        return None
    # The transaction may have deleted the target, or replaced it with another record.
    target = await transaction.get(targets[record_id].id)
    return target["id"] if target and target["seq"] == targets[record_id].seq else None


async def check_id_is_unaliased(
    transaction: WriteTransaction, record_id: str, seq: int | None = None
) -> None:
    """Raise `AlreadyExistsError` if `record_id` is the alias of a record other than `seq`."""
    alias = (await alias_lookups.load_aliases(transaction.snapshot, [record_id])).get(record_id)
    if alias and alias.seq != seq:
        raise AlreadyExistsError(
            f"{record_id} was merged into {alias.target_id}, and its id is reserved as an alias."
        )
