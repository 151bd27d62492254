"""Resolve reference columns such as `repEmail` and `customerName` to record ids."""

from collections.abc import Hashable

from salesgraph.errors import NotFoundError, quote_value
from salesgraph.ingest.mapping.fields import FeedFields, ReferenceLookup
from salesgraph.ingest.matching import lookups, merged_records
from salesgraph.ingest.matching.match_keys import normalize_match_value
from salesgraph.storage.model.records import Document
from salesgraph.storage.model.types import Reference
from salesgraph.storage.records import upserts
from salesgraph.storage.records.operations import RecordInput
from salesgraph.storage.transactions import prefetch
from salesgraph.storage.transactions.write_transaction import WriteTransaction


class ReferenceResolver:
    """Resolves the references in one batch of inputs. Call `load_targets` first."""

    def __init__(self, transaction: WriteTransaction, fields: FeedFields) -> None:
        self._transaction = transaction
        self._fields = fields
        # The lookups that occur in at least one input.
        self._used_lookups: dict[Reference, list[ReferenceLookup]] = {}
        # Target ids by lookup name, then by normalized value.
        self._ids_by_lookup: dict[str, dict[Hashable, list[str]]] = {}
        # A cache of unambiguous results: the target id by lookup name and raw value.
        self._resolved_ids: dict[tuple[str, str], str] = {}

    async def load_targets(self, inputs: list[RecordInput]) -> None:
        """Load the targets of `inputs`, trying each lookup only for inputs still unresolved."""
        input_keys: set[str] = set().union(*inputs)
        for reference, reference_lookups in self._fields.lookups_by_reference.items():
            unresolved = inputs
            for lookup in reference_lookups:
                self._ids_by_lookup[lookup.name] = {}
                if lookup.name not in input_keys:
                    continue
                self._used_lookups.setdefault(reference, []).append(lookup)
                values = list({data[lookup.name] for data in unresolved if data.get(lookup.name)})
                ids_by_value = await self._find_target_ids(reference, lookup, values)
                await merged_records.follow_aliases(
                    self._transaction,
                    reference.target,
                    lookup.target_field.name,
                    values,
                    ids_by_value,
                )
                self._ids_by_lookup[lookup.name] = ids_by_value
                if values and lookup is not reference_lookups[-1]:
                    unresolved = [
                        data for data in unresolved if not self._get_target_ids(lookup, data)
                    ]
        target_ids = [
            record_id
            for ids_by_value in self._ids_by_lookup.values()
            for ids in ids_by_value.values()
            for record_id in ids
        ]
        await self._transaction.load(target_ids)

    async def _find_target_ids(
        self, reference: Reference, lookup: ReferenceLookup, values: list[str]
    ) -> dict[Hashable, list[str]]:
        transaction = self._transaction
        target = reference.target
        if not values:
            return {}
        if lookup.target_field.name == "name":
            return await lookups.find_ids_by_value(transaction, target, "name", values)
        if lookup.target_field.unique:
            ids = await upserts.match_unique_values(
                transaction, target, lookup.target_field, values
            )
            pairs = zip(values, ids)
            return {
                normalize_match_value(lookup.target_field.name, value): [record_id]
                for value, record_id in pairs
                if record_id
            }
        valid_ids = [value for value in values if transaction.model.find_type(value) is target]
        await prefetch.prefetch_records(transaction, valid_ids)
        return {record_id: [record_id] for record_id in valid_ids if transaction.records[record_id]}

    def add_target(self, reference: Reference, record_id: str, data: RecordInput) -> None:
        """Register a record of this batch as a target, under the values in its input `data`."""
        self._resolved_ids.clear()
        for lookup in self._fields.lookups_by_reference[reference]:
            value = data.get(lookup.target_field.name)
            if value:
                match_value = normalize_match_value(lookup.target_field.name, value)
                ids = self._ids_by_lookup[lookup.name].setdefault(match_value, [])
                if record_id not in ids:
                    ids.append(record_id)

    def get_candidate_ids(self, reference: Reference, data: RecordInput) -> list[str]:
        """Return the ids of the records that `reference` in `data` may refer to."""
        for lookup in self._fields.lookups_by_reference[reference]:
            ids = self._get_target_ids(lookup, data)
            if ids:
                return ids
        return []

    def resolve_references(self, data: RecordInput, stored: Document) -> list[str]:
        """Replace the lookup values in `data` with target ids, and return any warnings.

        `stored` is the matched record, or empty for a new record.
        """
        warnings = []
        for reference, reference_lookups in self._used_lookups.items():
            if len(reference_lookups) == 1 and self._resolve_from_cache(reference_lookups[0], data):
                continue
            lookup_values = {
                lookup.name: data.pop(lookup.name)
                for lookup in reference_lookups
                if lookup.name in data
            }
            if any(lookup_values.values()):
                filled_lookups = [
                    lookup for lookup in reference_lookups if lookup_values.get(lookup.name)
                ]
                warnings += self._resolve_reference(filled_lookups, lookup_values, data, stored)
            elif lookup_values and reference.field.nullable:
                data[reference.field.name] = None
        return warnings

    def _resolve_from_cache(self, lookup: ReferenceLookup, data: RecordInput) -> bool:
        """Resolve `lookup` from the cache and return True on a hit. Most rows repeat a target."""
        target_id = self._resolved_ids.get((lookup.name, data.get(lookup.name, "")))
        if target_id is None:
            return False
        del data[lookup.name]
        data[lookup.reference.field.name] = target_id
        return True

    def _resolve_reference(
        self,
        filled_lookups: list[ReferenceLookup],
        lookup_values: RecordInput,
        data: RecordInput,
        stored: Document,
    ) -> list[str]:
        """Set the reference in `data` from the first lookup with a match. Return any warnings."""
        reference = filled_lookups[0].reference
        for lookup in filled_lookups:
            value = lookup_values[lookup.name]
            ids = self._get_target_ids(lookup, lookup_values)
            if len(ids) == 1:
                self._resolved_ids[lookup.name, value] = ids[0]
            if ids:
                data[reference.field.name] = _choose_target_id(lookup, value, ids, stored)
                return self._check_name_mismatch(lookup, filled_lookups[-1], lookup_values)
            if not _allows_missing_target(lookup):
                break
        message = _describe_missing_target(lookup, value)
        if not reference.field.nullable:
            raise NotFoundError(
                f"{message}. Feed {reference.target.plural} first.", field=lookup.name
            )
        if not _allows_missing_target(lookup):
            raise NotFoundError(f"{message}.", field=lookup.name)
        return [f"{message}, so the {reference.name} is not set from it."]

    def _check_name_mismatch(
        self, used_lookup: ReferenceLookup, last_lookup: ReferenceLookup, lookup_values: RecordInput
    ) -> list[str]:
        """Return a warning if the id and the name in `lookup_values` identify different records.

        An exported sheet has both columns, and a user who edits it may change only the name.
        """
        if used_lookup.target_field.name != "id" or last_lookup.target_field.name != "name":
            return []
        target = self._transaction.records.get(lookup_values[used_lookup.name])
        name = lookup_values[last_lookup.name]
        if not target or name == target["name"]:
            return []
        if target["id"] in self._get_target_ids(last_lookup, lookup_values):
            return []
        return [
            f"{used_lookup.name} refers to {quote_value(target['name'])}, "
            f"so {quote_value(name)} is ignored. Clear {used_lookup.name} to match by name."
        ]

    def _get_target_ids(self, lookup: ReferenceLookup, data: RecordInput) -> list[str]:
        value = data.get(lookup.name)
        if not value:
            return []
        match_value = normalize_match_value(lookup.target_field.name, value)
        return self._ids_by_lookup[lookup.name].get(match_value, [])


def _choose_target_id(lookup: ReferenceLookup, value: str, ids: list[str], stored: Document) -> str:
    """Return the current target if it is in `ids`, or else the only id. Raise if ambiguous."""
    current_id: str | None = stored.get(lookup.reference.field.name)
    if current_id and current_id in ids:
        return current_id
    if len(ids) > 1:
        raise lookups.build_ambiguous_match_error(
            lookup.reference.target, lookup.target_field.name, value, ids
        )
    return ids[0]


def _allows_missing_target(lookup: ReferenceLookup) -> bool:
    """Return whether a row is accepted even if `lookup` finds no record.

    A name is free text in most sources. A CRM export contains owner ids even if the CRM's users
    have not been imported into the org, and the ids of parent companies that it omits.
    """
    if lookup.target_field.name == "externalId":
        return lookup.reference.target.key == "rep" or bool(lookup.reference.field.hierarchy)
    return lookup.target_field.name == "name"


def _describe_missing_target(lookup: ReferenceLookup, value: str) -> str:
    target = lookup.reference.target.key
    if lookup.target_field.name == "name":
        return f"No {target} is named {quote_value(value)}"
    return f"No {target} has the {lookup.target_field.name} {quote_value(value)}"
