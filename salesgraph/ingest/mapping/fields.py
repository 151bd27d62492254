"""The fields that a feed can set for a record type, derived from the model."""

from collections.abc import Iterator
from typing import NamedTuple

from salesgraph.spreadsheets.columns import ID_HEADER
from salesgraph.storage.model.records import STAGE_ENTERED_AT, Money
from salesgraph.storage.model.types import Field, HashType, RecordType, Reference
from salesgraph.storage.records import upserts

ATTRIBUTE_PREFIX = "attributes."
DELETED = "deleted"
NAME_PARTS = ("firstName", "lastName")


class ReferenceLookup(NamedTuple):
    """A column that identifies a reference's target: `repEmail` finds `rep` by its `email`."""

    name: str
    reference: Reference
    target_field: Field


class FeedFields:
    """The fields of `record_type` that a column can be mapped to, grouped by purpose."""

    def __init__(self, record_type: RecordType) -> None:
        self.record_type = record_type
        # Fields by path, such as `address.city`. An amount uses its Money field's name: `value`.
        self.stored = dict(_iter_stored_fields(record_type))
        # Server-managed fields that a file can set only on a new record.
        self.create_only = [STAGE_ENTERED_AT] if record_type.name == "Initiative" else []
        self.stored |= {name: record_type.fields[name] for name in self.create_only}
        self.amounts = [name for name, field in self.stored.items() if is_money(field)]
        # The lookups of each reference, in priority order.
        self.lookups_by_reference = {
            reference: _build_lookups(reference) for reference in record_type.references.values()
        }
        self.lookups_by_name = {
            lookup.name: lookup
            for lookups in self.lookups_by_reference.values()
            for lookup in lookups
        }
        self.names = [ID_HEADER, *self.stored, *self.lookups_by_name, DELETED]
        self.name_parts = [part for part in NAME_PARTS if part not in self.stored]
        # The fields that a new record requires and that have no default.
        self.required = [field for field in record_type.required_fields if not _has_default(field)]
        self.default_to_now = [
            field.name for field in record_type.required_fields if field.defaults_to_now
        ]
        # The fields that rows are matched on, in priority order.
        self.match_fields = [ID_HEADER, *(field.name for field in record_type.unique_fields)]
        has_non_unique_email = "email" in self.stored and "email" not in self.match_fields
        if has_non_unique_email and not record_type.is_private:
            self.match_fields.append("email")
        self.match_fields.append("name")
        self.name_scope = _get_name_scope(record_type)

    def is_text_field(self, name: str) -> bool:
        if name in self.stored:
            return self.stored[name].type is str
        return name.startswith(ATTRIBUTE_PREFIX) or name in self.lookups_by_name


def is_money(field: Field) -> bool:
    return field.hash_type is not None and field.hash_type.cls is Money


def _iter_stored_fields(hash_type: HashType, prefix: str = "") -> Iterator[tuple[str, Field]]:
    for field in hash_type.input_fields.values():
        if field.refers:
            continue
        path = prefix + field.name
        yield path, field
        if field.hash_type:
            for nested_path, nested_field in _iter_stored_fields(field.hash_type, path + "."):
                if not (is_money(field) and nested_field.name == "amount"):
                    yield nested_path, nested_field


def _build_lookups(reference: Reference) -> list[ReferenceLookup]:
    target = reference.target
    lookups = [ReferenceLookup(reference.field.name, reference, target.fields["id"])]
    aliases = upserts.get_reference_aliases(reference.source)
    # Reversed, so that an email is tried before an external id, which the org may not have stored.
    for name, (aliased_reference, field) in reversed(aliases.items()):
        if aliased_reference is reference:
            lookups.append(ReferenceLookup(name, reference, field))
    name = reference.name + "Name"
    if name not in reference.source.fields:
        lookups.append(ReferenceLookup(name, reference, target.fields["name"]))
    return lookups


def _has_default(field: Field) -> bool:
    return field.default is not None or field.defaults_to_now or field.org_default


def _get_name_scope(record_type: RecordType) -> Reference | None:
    """Return the reference within whose target a name is matched, or None for the entire org.

    Every initiative may have a project named Survey, and every customer a deal named Renewal.
    Likewise, every rep may have a quota named Q1.
    """
    if not record_type.is_private:
        return None
    if record_type.parent:
        return record_type.parent
    if not record_type.owner_can_write:
        return record_type.owner
    references = record_type.references.values()
    return next((reference for reference in references if reference.target.key == "customer"), None)
