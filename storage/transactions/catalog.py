"""An org's catalog: the types and fields that it stores, and the state of each of its indexes.

An index is `building` until it contains every record, and then `complete`. Commits maintain both
kinds, and queries use only complete ones. A process whose model lacks an index cannot maintain it,
so its first write to that type marks the index `stale`. A stale index is cleared, and then rebuilt
by a process whose model has it.

A field that became built in after release 0.2.0 has the extra signature `=built-in`. If an org
stores that name without it, the values are those of a custom field, and must not be read.
"""

import secrets
from collections.abc import Iterable, Iterator
from enum import EnumType, StrEnum
from functools import cache, partial

from salesgraph.errors import RENAMING_HINT, UnavailableError, UnknownModelError
from salesgraph.storage.cache.org_cache import STORAGE_FORMAT
from salesgraph.storage.cache.readers import Reader
from salesgraph.storage.model import keys, stored_names
from salesgraph.storage.model.indexes import Index
from salesgraph.storage.model.records import BUILT_IN_TYPES
from salesgraph.storage.model.registry import Model
from salesgraph.storage.model.types import Field, HashType, RecordType, get_hash_type
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# The prefixes of the field names in the catalog's hash.
_INDEX_PREFIX = "index:"
_TYPE_PREFIX = "type:"
_REQUIRED_SUFFIX = "=required"
_BUILT_IN_SUFFIX = "=built-in"
_LIST_PREFIX = "listed:"
# The prefix of the flag that is set once a record type has had a field definition.
DEFINITIONS_PREFIX = "fieldDefinitions:"


class IndexState(StrEnum):
    """The state of an index in an org's catalog."""

    BUILDING = "building"
    COMPLETE = "complete"
    STALE = "stale"


class Catalog:
    """An org's stored catalog, compared with one model."""

    def __init__(self, model: Model, stored: dict[str, str] | None) -> None:
        self.model = model
        self.stored = stored or {}
        # The model's indexes that commits must maintain, and the subset that is not complete.
        self.maintained_indexes: dict[RecordType, list[Index]] = {
            record_type: [] for record_type in model.types.values()
        }
        self.building_indexes: list[Index] = []
        # The model's indexes that the catalog does not list.
        self.missing_indexes: list[Index] = []
        # The names of the indexes whose keys must be cleared.
        self.stale_index_names: set[str] = set()
        self._complete_index_names: set[str] = set()
        # The names of the org's indexes that the model lacks or defines differently.
        self._foreign_index_names: set[str] = set()
        self._classify_indexes()
        # An index that the model defines differently is replaced without waiting for a write.
        self.outdated_index_names = self._foreign_index_names & model.indexes.keys()

        self.types_with_definitions = {
            record_type
            for record_type in model.types.values()
            if DEFINITIONS_PREFIX + record_type.key in self.stored
        }

        # The stored types and fields that the model lacks, and the model's that are not recorded.
        self.colliding_names = sorted(set(self._iter_colliding_names()))
        self.unknown_names = [*self._iter_unknown_names(), *self.colliding_names]
        self._unrecorded_types = {
            name: fields
            for name, fields in _build_type_entries(model).items()
            if self.stored.get(name) != fields
        }

    def is_complete(self, record_type: RecordType, index_name: str) -> bool:
        return f"{record_type.key}.{index_name}" in self._complete_index_names

    def has_index(self, full_name: str) -> bool:
        """Return whether the org has the index `full_name`, in any state."""
        return _INDEX_PREFIX + full_name in self.stored

    @property
    def needs_maintenance(self) -> bool:
        return not self.unknown_names and bool(
            self.stale_index_names
            or self.outdated_index_names
            or self.missing_indexes
            or self.building_indexes
        )

    def require_compatible_model(self) -> None:
        """Raise `UnknownModelError` if the model lacks a stored type or field.

        This process would otherwise omit that data from an export, or orphan it in a write.
        """
        self.require_no_collisions()
        if self.unknown_names:
            raise UnknownModelError(
                f"This org stores {', '.join(self.unknown_names)}, "
                "which this process lacks or defines "
                "differently. Set SALESGRAPH_APP to the app that has them, or upgrade it."
            )

    def require_no_collisions(self) -> None:
        """Raise `UnknownModelError` if the model would misread custom data as built-in data."""
        if self.colliding_names:
            raise UnknownModelError(
                f"This org stores custom data as {', '.join(self.colliding_names)}, which collides "
                f"with a name that is now built in. {RENAMING_HINT}"
            )

    def get_changes_for_write(self, record_types: Iterable[RecordType]) -> dict[str, str]:
        """Return the catalog changes for a commit that writes records of `record_types`."""
        changes = dict(self._unrecorded_types)
        if self._foreign_index_names:
            written_type_keys = {record_type.key for record_type in record_types}
            changes |= build_stale_changes(
                name
                for name in self._foreign_index_names
                if name.partition(".")[0] in written_type_keys
            )
        return changes

    def get_index_entry(self, full_name: str) -> str | None:
        return self.stored.get(_INDEX_PREFIX + full_name)

    def _classify_indexes(self) -> None:
        for field, entry in self.stored.items():
            if not field.startswith(_INDEX_PREFIX):
                continue
            name = field.removeprefix(_INDEX_PREFIX)
            state, _, fingerprint = entry.partition(" ")
            index = self.model.indexes.get(name)
            if state == IndexState.STALE:
                self.stale_index_names.add(name)
            elif index is None or index.fingerprint != fingerprint:
                self._foreign_index_names.add(name)
            else:
                self.maintained_indexes[index.record_type].append(index)
                if state == IndexState.COMPLETE:
                    self._complete_index_names.add(name)
        for name, index in self.model.indexes.items():
            if not self.has_index(name):
                self.missing_indexes.append(index)
            elif (
                index in self.maintained_indexes[index.record_type]
                and name not in self._complete_index_names
            ):
                self.building_indexes.append(index)

    def _iter_colliding_names(self) -> Iterator[str]:
        """Yield the stored custom types, fields and lists that have a newer built-in name."""
        signatures_by_type = {
            name.removeprefix(_TYPE_PREFIX): set(entry.split())
            for name, entry in self.stored.items()
            if name.startswith(_TYPE_PREFIX)
        }
        for record_type in self.model.types.values():
            signatures = signatures_by_type.get(record_type.name, set())
            new_names = _get_new_built_in_names(record_type.name)
            if signatures and "id" in new_names and "id" + _BUILT_IN_SUFFIX not in signatures:
                yield record_type.name
                continue
            for name in new_names:
                if name + _BUILT_IN_SUFFIX in signatures:
                    continue
                if name in _get_field_names(signatures):
                    yield f"{record_type.name}.{name}"
                # A nested object and a list both have a key that ends with their name.
                field = record_type.fields[name]
                if field.refers:
                    reference = record_type.references[name.removesuffix("Id")]
                    key_owner, key_suffix = reference.target.name, reference.list_name
                elif field.nested:
                    key_owner, key_suffix = record_type.name, name
                else:
                    continue
                if (key_owner, key_suffix) in _iter_stored_keys(signatures_by_type):
                    yield f"{key_owner}.{key_suffix}"

    def _iter_unknown_names(self) -> Iterator[str]:
        model_types = _build_type_entries(self.model)
        for name, fields in self.stored.items():
            if not name.startswith(_TYPE_PREFIX):
                continue
            type_name = name.removeprefix(_TYPE_PREFIX)
            if name not in model_types:
                yield type_name
                continue
            stored_signatures = set(fields.split())
            model_signatures = set(model_types[name].split())
            # Existing records have no value for a new field, so it must have a default.
            newly_required = {
                signature
                for signature in model_signatures - stored_signatures
                if signature.endswith(_REQUIRED_SUFFIX)
            }
            differing = (stored_signatures - model_signatures) | newly_required
            for field in sorted({signature.partition("=")[0] for signature in differing}):
                yield f"{type_name}.{field}"


def build_state_changes(state: IndexState, indexes: Iterable[Index]) -> dict[str, str]:
    """Return the catalog changes that set `indexes` to `state`."""
    return {_INDEX_PREFIX + index.full_name: f"{state} {index.fingerprint}" for index in indexes}


def build_stale_changes(full_names: Iterable[str]) -> dict[str, str]:
    """Return the catalog changes that mark indexes as stale.

    The random suffix lets the process that clears an index detect that it became stale again.
    """
    return {
        _INDEX_PREFIX + name: f"{IndexState.STALE} {secrets.token_hex(4)}" for name in full_names
    }


def build_cleared_changes(full_names: Iterable[str]) -> dict[str, None]:
    """Return the catalog changes that remove indexes."""
    return {_INDEX_PREFIX + name: None for name in full_names}


async def check_name_collisions(snapshot: ReadTransaction) -> None:
    """Raise `UnknownModelError` if the org stores custom data under a built-in name."""
    (catalog,) = await snapshot.begin_scan().load(
        get_catalog_reader(snapshot.model), [keys.CATALOG]
    )
    catalog.require_no_collisions()


async def load_catalog(snapshot: ReadTransaction) -> Catalog:
    """Load the org's catalog, and flag the org if its indexes need maintenance."""
    reader = get_catalog_reader(snapshot.model)
    catalog: Catalog = await snapshot.load_resident(reader, keys.CATALOG)
    if snapshot.at_commit.format < STORAGE_FORMAT:
        raise UnavailableError("The org is about to be upgraded. Try again.")
    if catalog.needs_maintenance:
        snapshot.org_cache.needs_maintenance = True
    return catalog


@cache
def get_catalog_reader(model: Model) -> Reader:
    return Reader("hash", dict[str, str] | None, partial(Catalog, model))


@cache
def _build_type_entries(model: Model) -> dict[str, str]:
    return {
        _TYPE_PREFIX + record_type.name: " ".join(sorted(_iter_signatures(record_type)))
        for record_type in model.types.values()
    }


def _iter_signatures(hash_type: HashType, path_prefix: str = "") -> Iterator[str]:
    for field in hash_type.fields.values():
        if field.hash_type:
            yield from _iter_signatures(field.hash_type, f"{path_prefix}{field.name}.")
        else:
            yield f"{path_prefix}{field.name}={_get_storage_signature(field)}"
        # The catalog lists the record types already, each in its own entry.
        if isinstance(field.type, EnumType) and not (
            isinstance(hash_type, RecordType) and field.type is hash_type.model.record_type_enum
        ):
            yield from (f"{path_prefix}{field.name}={value}" for value in field.type.__members__)
        if not path_prefix and not field.nullable and field.default is None:
            yield field.name + _REQUIRED_SUFFIX
    if isinstance(hash_type, RecordType):
        for reference in hash_type.references.values():
            yield f"{reference.field.name}={_LIST_PREFIX}{reference.list_name}"
        yield from (name + _BUILT_IN_SUFFIX for name in _get_new_built_in_names(hash_type.name))


@cache
def _get_new_built_in_names(type_name: str) -> list[str]:
    """Return the built-in fields of `type_name` whose names an earlier release left to users."""
    original_names = stored_names.get_original_field_names(type_name)
    return [
        name
        for cls in BUILT_IN_TYPES
        if cls.__name__ == type_name
        for name in get_hash_type(cls).fields
        if name not in original_names and not name.startswith("_")
    ]


def _get_field_names(signatures: Iterable[str]) -> set[str]:
    """Return the names of the top-level fields that `signatures` describe."""
    return {signature.partition("=")[0].partition(".")[0] for signature in signatures}


def _iter_stored_keys(signatures_by_type: dict[str, set[str]]) -> Iterator[tuple[str, str]]:
    """Yield the type name and the key suffix of each stored list and typed nested object."""
    kind_names = set(stored_names.REFERENCE_KIND_NAMES.values())
    for type_name, signatures in signatures_by_type.items():
        targets_by_field = {}
        list_names_by_field = {}
        for signature in signatures:
            path, _, value = signature.partition("=")
            kind_name, _, argument = value.partition(":")
            if "." in path:
                yield type_name, path.partition(".")[0]
            elif value.startswith(_LIST_PREFIX):
                list_names_by_field[path] = argument
            elif kind_name in kind_names and argument:
                targets_by_field[path] = argument
        for path, target_name in targets_by_field.items():
            yield target_name, list_names_by_field[path]


def _get_storage_signature(field: Field) -> str:
    """Return what processes must agree on to read `field` and maintain its lists and keys."""
    if field.refers:
        return f"{stored_names.REFERENCE_KIND_NAMES[field.refers.kind]}:{field.refers.target}"
    if field.unique:
        return f"unique:{field.unique.any_case}"
    if isinstance(field.type, EnumType):
        return "enum"
    return stored_names.get_type_name(field.type)
