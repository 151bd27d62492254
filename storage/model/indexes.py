"""The list and index entries of a record. A commit writes their difference, and `check` audits it.

A record appears in a list as its index member (see `keys.encode_member`). In a sorted index, a
sort key and a tab precede that. Every score is 0, so Redis orders the members lexicographically.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from enum import EnumType
from typing import Any

from salesgraph.storage.model import keys, search_terms, sort_keys, stored_names
from salesgraph.storage.model.records import COLLABORATORS, PARTITION, SHARE, Document
from salesgraph.storage.model.traits import Tags
from salesgraph.storage.model.types import Field, FieldPath, RecordType

# The prefix of the Redis commands for each data structure, as in ZADD and SADD.
SORTED = "Z"
SET = "S"
# The prefix of an array element's sort key, which `has` matches and `eq` does not.
ELEMENT = "e"
# The sort keys of an object and of an array. They only indicate that the attribute exists.
CONTAINER = "o"
ARRAY = CONTAINER + "a"
# The name of the word index. It cannot collide with a field name.
WORDS = "#words"
ATTRIBUTES = "attributes"
# A term's rank is 0 at the start of the name, 1 later in the name, and this in another field.
OTHER_FIELD_RANK = 2
# A name with more terms ranks as if it had this many.
MAX_NAME_TERMS = 9
# Part of every fingerprint. Increment it when index key names or the entry format change.
_LAYOUT_VERSION = 1

# (structure, key, member), where the structure is SORTED or SET.
type Entry = tuple[str, str, str]


def get_member(record: Document) -> str:
    """Return the index member that represents `record` in lists and indexes."""
    return keys.encode_member(record["seq"], record["id"])


def build_list_entries(record_type: RecordType, record: Document, member: str) -> list[Entry]:
    """Return the entries of `record` in its partition's list and its reference targets' lists."""
    entries = [(SORTED, keys.get_partition_list_key(record[PARTITION], record_type), member)]
    for name, list_name in record_type.target_lists:
        target_id = record.get(name)
        if target_id:
            entries.append((SORTED, keys.get_list_key(target_id, list_name), member))
    if SHARE in record:
        entries += build_share_entries(record_type, record)
    return entries


def build_share_entries(record_type: RecordType, record: Document) -> list[Entry]:
    """Return the entries of `record` in its share, which has lists but no indexes."""
    share = record[SHARE]
    member = get_member(record)
    entries = [(SORTED, keys.get_partition_list_key(share, record_type), member)]
    for rep_id in get_collaborator_ids(record_type, record):
        entries.append((SORTED, keys.get_collaborators_key(share), f"{rep_id}\t{member}"))
    for rep_id in record.get(COLLABORATORS, ()):
        share_member = keys.encode_member(
            record["seq"], f"{share} {record[PARTITION]} {record['id']}"
        )
        entries.append((SORTED, keys.get_shares_key(rep_id), share_member))
    return entries


def get_collaborator_ids(record_type: RecordType, record: Document) -> list[str]:
    """Return the ids of the reps whom `record` makes collaborators on its initiative."""
    names = [reference.field.name for reference in record_type.collaborator_references]
    return [record[name] for name in names if name in record]


class Index(ABC):
    """A secondary index on one record type. Each partition has its own keys."""

    structure = SORTED

    def __init__(
        self, record_type: RecordType, name: str, fields: Sequence[Field], signature: str
    ) -> None:
        """The entries depend on `fields`. `signature` encodes all else that affects them."""
        self.record_type = record_type
        self.name = name
        self.full_name = f"{record_type.key}.{name}"
        self.field_names = frozenset(field.name for field in fields)
        self.fingerprint = f"{_LAYOUT_VERSION}/{signature}"

    @abstractmethod
    def build_entries(self, record: Document, member: str, key_prefix: str) -> list[Entry]:
        """Return the entries of `record` in this index.

        `key_prefix` is the common prefix of the type's index keys in the record's partition.
        """


class FieldIndex(Index):
    """An index on one field: a set per value if it has low cardinality, or else a sorted set."""

    def __init__(self, record_type: RecordType, field_path: FieldPath) -> None:
        field = field_path.field
        # A record that was stored before the field existed is indexed under its default.
        signature = f"{stored_names.get_type_name(field.type)}={field.default}"
        if field.type is str:
            signature += f"/fold{sort_keys.FOLDING_VERSION}"
        super().__init__(record_type, field_path.name, field_path.path[:1], signature)
        self._first_segment, *self._inner_segments = [field.name for field in field_path.path]
        self._sort_key = field.scalar.sort_key
        if field.scalar.has_low_cardinality:
            self.structure = SET
        # The precomputed set name for each member of an enum.
        self._set_names: dict[object, str] = {}
        if isinstance(field.type, EnumType):
            enum_values: Iterable[object] = field.type
            self._set_names = {
                value: keys.get_value_index_name(self.name, value) for value in enum_values
            }

    def build_entries(self, record: Document, member: str, key_prefix: str) -> list[Entry]:
        value: Any = record.get(self._first_segment)
        if self._inner_segments:
            for segment in self._inner_segments:
                if value is None:
                    break
                value = value.get(segment)
        if self.structure == SORTED:
            sort_key = sort_keys.NULL if value is None else self._sort_key(value)
            return [(SORTED, key_prefix + self.name, f"{sort_key}\t{member}")]
        if type(value) is Tags:
            return [
                (SET, key_prefix + keys.get_value_index_name(self.name, tag), member)
                for tag in value
            ]
        name = self._set_names.get(value) or keys.get_value_index_name(self.name, value)
        return [(SET, key_prefix + name, member)]


class WordIndex(Index):
    """The full-text index on the searched fields. The first of them is ranked as the name."""

    def __init__(self, record_type: RecordType) -> None:
        fields = record_type.searched_fields
        names = ",".join(field.name + "#" * field.is_phone for field in fields)
        signature = f"{names}/fold{sort_keys.FOLDING_VERSION}/terms{search_terms.VERSION}"
        super().__init__(record_type, WORDS, fields, signature)
        self._name_field, *self._other_fields = fields

    def build_entries(self, record: Document, member: str, key_prefix: str) -> list[Entry]:
        key = key_prefix + WORDS
        return [(SORTED, key, term_member) for term_member in self.build_members(record, member)]

    def build_members(self, record: Document, member: str) -> list[str]:
        """Return a sorted-set member for each term of `record`.

        It consists of the term, a rank digit, a digit for the name's term count, and `member`.
        """
        name_field = self._name_field
        ranks = {}
        for field in self._other_fields:
            if field.name in record:
                for term in extract_field_terms(field, record[field.name]):
                    ranks[term] = OTHER_FIELD_RANK
        name_terms = extract_field_terms(name_field, record.get(name_field.name))
        for index, term in enumerate(name_terms):
            ranks[term] = get_term_rank(True, index > 0)
        suffix = f"{min(len(name_terms), MAX_NAME_TERMS)}\t{member}"
        return [f"{term}\t{rank}{suffix}" for term, rank in ranks.items()]


def extract_field_terms(field: Field, text: str | None) -> list[str]:
    if text is None:
        return []
    if field.is_phone:
        return search_terms.extract_phone_terms(text)
    return search_terms.extract_terms(text)


def get_term_rank(is_name: bool, is_later_term: Any) -> Any:
    """Return the rank of a term, or an array of ranks if `is_later_term` is an array of flags."""
    if is_name:
        return 1 * is_later_term
    return OTHER_FIELD_RANK


class AttributeIndex(Index):
    """An index with one sorted set per attribute path. Paths do not continue inside arrays."""

    def __init__(self, record_type: RecordType) -> None:
        super().__init__(record_type, ATTRIBUTES, [record_type.fields[ATTRIBUTES]], "json2")

    def build_entries(self, record: Document, member: str, key_prefix: str) -> list[Entry]:
        if ATTRIBUTES not in record:
            return []
        return [
            (SORTED, key_prefix + keys.get_attribute_index_name(path), f"{sort_key}\t{member}")
            for path, sort_key in _iter_attribute_sort_keys(record[ATTRIBUTES], ())
        ]


def _iter_attribute_sort_keys(
    attributes: dict[str, Any], parent_path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], str]]:
    for name, value in attributes.items():
        path = (*parent_path, name)
        if isinstance(value, dict):
            yield path, CONTAINER
            yield from _iter_attribute_sort_keys(value, path)
        elif isinstance(value, list):
            yield path, ARRAY
            for item in value:
                sort_key = sort_keys.encode_json_scalar(item)
                if sort_key:
                    yield path, ELEMENT + sort_key
        elif value is not None:
            yield path, str(sort_keys.encode_json_scalar(value))


def build_indexes(record_type: RecordType) -> list[Index]:
    indexes: list[Index] = [FieldIndex(record_type, path) for path in record_type.indexed_paths]
    if record_type.searched_fields:
        indexes.append(WordIndex(record_type))
    indexes.append(AttributeIndex(record_type))
    return indexes


def build_entries(
    record_type: RecordType, record: Document, indexes: Sequence[Index], include_lists: bool = True
) -> list[Entry]:
    """Return the entries of `record` in `indexes` and, if `include_lists` is set, in lists."""
    member = get_member(record)
    entries = build_list_entries(record_type, record, member) if include_lists else []
    key_prefix = keys.get_index_key(record[PARTITION], record_type, "")
    for index in indexes:
        entries += index.build_entries(record, member, key_prefix)
    return entries
