"""Batched prefetching of the values that a write would otherwise load one round trip at a time."""

from collections import defaultdict
from collections.abc import Coroutine, Iterable
from typing import Any

from salesgraph.concurrency import gather_eagerly
from salesgraph.storage.model import keys
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import alias_lookups
from salesgraph.storage.transactions.write_transaction import WriteTransaction


async def prefetch_references(
    transaction: WriteTransaction, inputs: list[tuple[RecordType, dict[str, Any]]]
) -> None:
    """Load the ids, reference targets and unique values in `inputs` and their nested children."""
    inputs_by_type = defaultdict(list)
    # Children are appended to `inputs` during the iteration.
    for record_type, data in inputs:
        transaction.check_record_count(len(inputs))
        inputs_by_type[record_type].append(data)
        for name, reference in record_type.children.items():
            inputs += [(reference.source, child) for child in data.get(name) or ()]
    ids = [data.get("id") for _, data in inputs]
    target_ids = []
    unique_keys = []
    possible_alias_ids: list[str] = []
    for record_type, type_inputs in inputs_by_type.items():
        if record_type.key in alias_lookups.MERGEABLE_TYPE_KEYS:
            provided_ids = [data["id"] for data in type_inputs if data.get("id")]
            if provided_ids and await alias_lookups.has_aliases(transaction.snapshot, record_type):
                possible_alias_ids += provided_ids
        target_ids += collect_target_ids(record_type, type_inputs)
        unique_keys += collect_unique_keys(record_type, type_inputs)
    records_load = prefetch_records(transaction, ids + target_ids)
    if possible_alias_ids:
        # A create cannot take an aliased id. That check shares the round trip of the records.
        aliases_load = alias_lookups.load_aliases(transaction.snapshot, possible_alias_ids)
        loads: list[Coroutine[Any, Any, Any]] = [records_load, aliases_load]
        await gather_eagerly(loads)
    else:
        await records_load
    if len(target_ids) > 1:
        await prefetch_alias_targets(transaction, target_ids)
    await transaction.load_unique_entries(unique_keys)


async def prefetch_alias_targets(transaction: WriteTransaction, ids: Iterable[Any]) -> None:
    """Load the alias targets of those of `ids` that `prefetch_records` found to be missing."""
    records = transaction.records
    if missing_ids := [value for value in ids if records.get(value, True) is None]:
        targets = await alias_lookups.resolve_aliases(transaction.snapshot, missing_ids)
        await transaction.load((target.id for target in targets.values()), include_nested=True)


def collect_target_ids(record_type: RecordType, inputs: list[dict[str, Any]]) -> list[Any]:
    """Return the distinct values of the references in `inputs`."""
    names = [reference.field.name for reference in record_type.references.values()]
    return list({data[name]: None for name in names for data in inputs if data.get(name)})


def collect_unique_keys(record_type: RecordType, inputs: list[dict[str, Any]]) -> list[str]:
    """Return the key of each unique value in `inputs`."""
    return [
        keys.get_unique_key(record_type, field, data[field.name])
        for field in record_type.unique_fields
        for data in inputs
        if data.get(field.name)
    ]


async def prefetch_records(
    transaction: WriteTransaction, ids: Iterable[Any], include_nested: bool = False
) -> None:
    """Load the records with `ids`, ignoring any value that is not a well-formed id."""
    valid_ids = [value for value in dict.fromkeys(ids) if transaction.model.find_type(value)]
    await transaction.load(valid_ids, include_nested)
