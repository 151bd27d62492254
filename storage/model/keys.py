"""The names of an org's Redis keys, without the `{slug}:` prefix that the Lua scripts add.

| Key | Contents |
|---|---|
| `project:42` | A record. Its key is its id. |
| `project:42:site` | A nested object |
| `project:42:teams` | The index members of the records that reference it |
| `project:42:history:…` | Its history, for one creation sequence number |
| `project:42:trashed` | The deleted records that had this id |
| `project:42:trash:…` | Its deleted children |
| `contact:9:trash:…:links` | The references to it that a restore sets again |
| `deleted:project:externalId:…` | The deleted projects with that `externalId` |
| `in:rep:7:project` | The index members of all the projects in a partition |
| `in:rep:7:project:dueDate` | An index of those projects |
| `rep:7:sync:project` | A sync set: the commit timestamp of each project's last change |
| `rep:7:sight` | Visibility changes: when the rep gained or lost each other rep and share |
| `rep:7:arrivals` | When each record entered the partition, for weeks after anyone loses access |
| `rep:7:shares` | The share, owner and id of each initiative on which the rep collaborates |
| `in:share:…:project`, `share:…:sync:project`, `share:…:arrivals` | The same for one share |
| `share:…:namings` | Collaborator references: the records in a share that reference each rep |
| `columns:project`, `columns:project:staging` | The column snapshot, and one that is being built |
| `size:initiative:3` | The size of its subtree, in records |
| `rep:7:created-tokens`, `token:…:children` | The index members of the tokens that each created |
| `unique:…`, `token:…` | Unique-index entries and tokens |
| `erased-id:…`, `erased-id:secrets` | The digest of an erased id or `externalId`; the HMAC keys |
| `merge-alias:customer:7`, `merge-aliases:customer…` | A merged record's alias; lists of aliases |
| `receipt:…`, `import:…` | Idempotency records; each imported file's progress, and staging lists |

User-supplied text is percent-encoded, so it contains no `:`. Long text is replaced by `#` and a
digest.
"""

import secrets
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote

from salesgraph.storage.model.types import Field, RecordType, Reference

# These three keys are outside any org, so they have no prefix.
# A hash of every org's slug, and whether the org is being deleted.
ORG_REGISTRY = "salesgraph:orgs"
# The equivalent of `ERASED` for whole orgs. Only the embedded server has it.
ORG_ERASED = "{salesgraph:orgs}:erased"
# The orgs that may have a webhook, scored by when each last created one. Workers poll only this
# key, so the other orgs cost them nothing.
WEBHOOK_ORGS = "salesgraph:webhooks"

META = "meta"
# The field of `META` with the earliest timestamp at which every initiative's state is known.
KNOWN_FROM = "knownFrom"
# The field of `META` that is set if the org needs no `stage_time_backfill.py`.
STAGE_TIMES_DERIVED = "stageTimesDerived"
# The field of `META` that each restore changes. Event cursors contain it.
RESTORE_ID = "restoreId"

LOG = "log"
EVENT_STREAM = "history"
# The org's stored types and fields, and the state of each index.
CATALOG = "catalog"
# The index build progress of each type, and the lease of the process that builds the indexes.
BUILD_PROGRESS = "building"
BUILDER = "builder"
# The commit timestamp of each sync set's last change.
CHANGED = "changed"
# Every deletion that can still be restored.
TRASH = "trash"
# Set once every record in the trash is in the index by `externalId`.
TRASH_INDEXED = "trash-indexed"
# The records whose referrers are being unlinked or relinked in batches.
LINK_JOBS = "link-jobs"
# Set by an erasure. The embedded server then rewrites its files, and deletes it.
ERASED = "erased"
_ERASURE = "erased-id"
# The HMAC keys of the erasure digests. A restore preserves them, unlike the cursor secret.
ERASURE_SECRETS = f"{_ERASURE}:secrets"
# The org's webhooks, their delivery progress, and the lease of the process that sends them.
WEBHOOKS = "webhooks"
WEBHOOK_PROGRESS = "webhook-progress"
WEBHOOK_SENDER = "webhook-sender"
# These exist during a restore: its owner, the replaced org's reps, and the backup's event stream.
RESTORE_STATE = "restore-state"
RESTORE_REPS = "restore-reps"
RESTORE_EVENTS = "restore-events"
# Never stored. A commit logs it as written when it affects authentication or visibility.
ACCESS = "access"
# The keys that are not derived from a record.
METADATA_KEYS = {
    META,
    LOG,
    CATALOG,
    BUILD_PROGRESS,
    BUILDER,
    CHANGED,
    TRASH,
    TRASH_INDEXED,
    LINK_JOBS,
    ERASED,
    WEBHOOKS,
    WEBHOOK_PROGRESS,
    WEBHOOK_SENDER,
    "head",
    EVENT_STREAM,
    RESTORE_STATE,
    RESTORE_REPS,
    RESTORE_EVENTS,
    "tombstones",
    "leases",
}

# The reserved suffixes of a record's or a share's key. A model's field and list names add others.
TOKENS = "tokens"
# Not an identifier, so it cannot collide with a list name in a model.
CREATED_TOKENS = "created-tokens"
_SHARES = "shares"
_COLLABORATORS = "namings"
_SYNC = "sync"
_VISIBILITY = "sight"
_ENTRY_TIMES = "arrivals"
_SYNC_SUFFIXES = (_SYNC, _VISIBILITY, _ENTRY_TIMES)
_HISTORY = "history"
_TRASHED = "trashed"
_HISTORY_SUFFIXES = (_HISTORY, _TRASHED, TRASH)
_FORMAT_1_INDEX = "ix"
_SHARE = "share"
SIZE_PREFIX = "size:"
_COLUMNS = "columns"
_STAGING = "import:staging"
_ALIAS = "merge-alias"
_ALIAS_LIST = "merge-aliases"
# The suffix of a token's key.
CHILD_TOKENS = "children"
# The single name that represents all indexes of storage format 1 until they are cleared.
FORMAT_1_INDEXES = "format-1"

# An index member is a creation sequence number in 13 hex digits, a space and a record id.
_MEMBER_FORMAT = "%013x %s"
MEMBER_FORMAT_BYTES = _MEMBER_FORMAT.encode()
MEMBER_ID_OFFSET = 14
_MAX_SEGMENT_LENGTH = 64


class KeyKind(Enum):
    """The purpose of a Redis key."""

    RECORD = auto()
    NESTED = auto()
    LIST = auto()
    INDEX = auto()
    SYNC = auto()
    UNIQUE_ENTRY = auto()
    TOKEN = auto()
    EXPIRING = auto()
    HISTORY = auto()
    ERASURE = auto()
    ALIAS = auto()
    METADATA = auto()
    UNKNOWN = auto()


# The first segments of the keys that do not start with a record id.
_KINDS_BY_PREFIX = {
    "in": KeyKind.LIST,
    "unique": KeyKind.UNIQUE_ENTRY,
    "token": KeyKind.TOKEN,
    "receipt": KeyKind.EXPIRING,
    "import": KeyKind.METADATA,
    "lease": KeyKind.EXPIRING,
    "deleted": KeyKind.HISTORY,
    _SHARE: KeyKind.SYNC,
    _ERASURE: KeyKind.ERASURE,
    _ALIAS_LIST: KeyKind.LIST,
    "size": KeyKind.METADATA,
    _COLUMNS: KeyKind.METADATA,
}


def encode_member(seq: int, record_id: str) -> str:
    """Return the index member for a record. Members sort in creation order."""
    return _MEMBER_FORMAT % (seq, record_id)


def parse_member_seq(member: str) -> int:
    """Return the creation sequence number in the index `member`."""
    return int(member[: MEMBER_ID_OFFSET - 1], 16)


def get_nested_key(key: str, name: str) -> str:
    """Append `name` to `key` as one segment: percent-encoded, or as a digest if it is too long."""
    segment = name
    # Most names need no quoting, and quoting is slow.
    if not (name.isascii() and (name.isalnum() or name.replace("-", "").isalnum())):
        segment = quote(name, safe="")
    if len(segment) > _MAX_SEGMENT_LENGTH:
        segment = "#" + _compute_digest(name)
    return f"{key}:{segment}"


def get_list_key(parent_id: str, list_name: str) -> str:
    """Return the key of the list `list_name` of the record `parent_id`."""
    return f"{parent_id}:{list_name}"


def get_referrers_key(reference: Reference, target_id: str) -> str:
    """Return the key of the list of records whose `reference` is `target_id`.

    The list of a rep's privately owned records is the rep's partition list.
    """
    if reference.is_partition_list:
        return get_partition_list_key(target_id, reference.source)
    return get_list_key(target_id, reference.list_name)


def get_partition_list_key(partition: str, record_type: RecordType) -> str:
    """Return the key of the list of all `record_type` records in `partition`."""
    return f"in:{partition}:{record_type.key}"


@lru_cache(128)
def get_partition_list_keys(
    partitions: tuple[str, ...], record_type: RecordType
) -> tuple[str, ...]:
    """Return each partition's list key. Cached, because a caller can have hundreds of them."""
    return tuple(get_partition_list_key(partition, record_type) for partition in partitions)


def generate_share_key() -> str:
    """Return a random share key. An initiative's id is unsuitable, because ids can be reused."""
    return f"{_SHARE}:{secrets.token_urlsafe(9)}"


def is_share_key(partition: str) -> bool:
    return partition.startswith(f"{_SHARE}:")


def get_shares_key(rep_id: str) -> str:
    return f"{rep_id}:{_SHARES}"


def get_collaborators_key(share: str) -> str:
    return f"{share}:{_COLLABORATORS}"


def get_index_key(partition: str, record_type: RecordType, name: str) -> str:
    return f"in:{partition}:{record_type.key}:{name}"


def get_value_index_name(field: str, value: object) -> str:
    """Return the name of the index set of the records whose `field` equals `value`."""
    return get_nested_key(field, str(value))


def get_attribute_index_name(path: tuple[str, ...]) -> str:
    name = "attributes"
    for segment in path:
        name = get_nested_key(name, segment)
    return name


def get_unique_key(record_type: RecordType, field: Field, value: str) -> str:
    if field.unique and field.unique.any_case:
        value = value.casefold()
    return get_nested_key(f"unique:{record_type.key}:{field.name}", value)


def get_sync_key(partition: str, record_type: RecordType) -> str:
    return f"{partition}:{_SYNC}:{record_type.key}"


@lru_cache(128)
def get_sync_keys(partitions: tuple[str, ...], record_type: RecordType) -> tuple[str, ...]:
    return tuple(get_sync_key(partition, record_type) for partition in partitions)


def parse_sync_key(key: str) -> tuple[str, str]:
    """Return the partition and the type key. The latter is empty if `key` is not a sync set."""
    partition, _, type_key = key.partition(f":{_SYNC}:")
    return partition, type_key


def get_visibility_key(rep_id: str) -> str:
    return f"{rep_id}:{_VISIBILITY}"


def get_entry_times_key(partition: str) -> str:
    return f"{partition}:{_ENTRY_TIMES}"


def get_history_key(record_id: str, seq: int) -> str:
    return f"{record_id}:{_HISTORY}:{seq:x}"


def get_size_key(record_id: str) -> str:
    return SIZE_PREFIX + record_id


def get_column_snapshot_key(record_type: RecordType) -> str:
    return f"{_COLUMNS}:{record_type.key}"


def get_column_staging_key(record_type: RecordType) -> str:
    return f"{_COLUMNS}:{record_type.key}:staging"


def get_trashed_key(record_id: str) -> str:
    return f"{record_id}:{_TRASHED}"


def get_trashed_children_key(parent_id: str, seq: int) -> str:
    return f"{parent_id}:{TRASH}:{seq:x}"


def get_pending_links_key(target_id: str, seq: int) -> str:
    return f"{target_id}:{TRASH}:{seq:x}:links"


def get_trashed_external_id_key(record_type: RecordType, external_id: str) -> str:
    return get_nested_key(f"{get_deletions_key(record_type)}:externalId", external_id)


def get_deletions_key(record_type: RecordType) -> str:
    """Return the key of all deletions, of any age, of a type that supports `asOf` queries."""
    return f"deleted:{record_type.key}"


def get_erasure_key(digest: str) -> str:
    return f"{_ERASURE}:{digest}"


def get_alias_key(source_id: str) -> str:
    return f"{_ALIAS}:{source_id}"


def get_alias_list_key(record_type: RecordType, field_name: str = "", value: str = "") -> str:
    """Return the key of the list of a type's aliases: all, or those with `value` in a field."""
    key = f"{_ALIAS_LIST}:{record_type.key}"
    return get_nested_key(f"{key}:{field_name}", value) if field_name else key


def get_incoming_aliases_key(target_id: str, seq: int) -> str:
    return f"{_ALIAS_LIST}:{target_id}:{seq:x}:sources"


def get_idempotency_record_key(rep_id: str, idempotency_key: str) -> str:
    return f"receipt:{rep_id}:{_compute_digest(idempotency_key)}"


def get_import_progress_key(file_digest: str) -> str:
    return f"import:{file_digest[:32]}"


def get_import_writer_key(file_digest: str) -> str:
    return f"{get_import_progress_key(file_digest)}:writer"


def generate_staging_key() -> str:
    return f"{_STAGING}:{secrets.token_hex(16)}"


def _compute_digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:32]


class KeyInfo(NamedTuple):
    """The result of `classify_key`."""

    kind: KeyKind
    # For an index, its name, such as `project.dueDate`. For a hash, the id of its record or token.
    owner: str = ""


def classify_key(key: str, types: Mapping[str, RecordType]) -> KeyInfo:
    """Parse `key` to determine what it stores. `types` is the model's `types` mapping."""
    if key in METADATA_KEYS:
        return KeyInfo(KeyKind.METADATA)
    segments = key.split(":")
    prefix = segments[0]
    owner_id = ":".join(segments[:2])
    if prefix == "in" and len(segments) > 4:
        return KeyInfo(KeyKind.INDEX, f"{segments[3]}.{segments[4]}")
    if prefix == _SHARE and segments[2:] == [_COLLABORATORS]:
        return KeyInfo(KeyKind.LIST)
    if (prefix, *segments[2:]) in (("token", CHILD_TOKENS), ("rep", CREATED_TOKENS)):
        return KeyInfo(KeyKind.LIST)
    if owner_id == _STAGING:
        return KeyInfo(KeyKind.EXPIRING, owner_id)
    if prefix == _ALIAS:
        return KeyInfo(KeyKind.ALIAS, ":".join(segments[1:]))
    if prefix in _KINDS_BY_PREFIX:
        return KeyInfo(_KINDS_BY_PREFIX[prefix], owner_id)
    if prefix not in types or len(segments) == 1:
        return KeyInfo(KeyKind.UNKNOWN)
    if len(segments) == 2:
        return KeyInfo(KeyKind.RECORD, owner_id)
    suffix = segments[2]
    if suffix in _SYNC_SUFFIXES:
        return KeyInfo(KeyKind.SYNC)
    if suffix in _HISTORY_SUFFIXES:
        return KeyInfo(KeyKind.HISTORY)
    if suffix == _FORMAT_1_INDEX:
        return KeyInfo(KeyKind.INDEX, FORMAT_1_INDEXES)
    if len(segments) == 3 and (suffix in (TOKENS, _SHARES) or suffix in types[prefix].lists):
        return KeyInfo(KeyKind.LIST)
    return KeyInfo(KeyKind.NESTED, owner_id)


def validate_key_names(record_types: Iterable[RecordType]) -> None:
    """Raise `TypeError` if two names in `record_types` could produce the same Redis key.

    Ids and user-supplied text contain no extra `:`, so keys are distinct if their first segments
    are, or else the segments after the record id. Index names are field names, which are unique.
    """
    used_prefixes = {*_KINDS_BY_PREFIX, *METADATA_KEYS}
    for record_type in record_types:
        if record_type.key in used_prefixes:
            raise TypeError(
                f"The key prefix {record_type.key!r} is already in use. "
                f"Rename the type {record_type.name}."
            )
        used_prefixes.add(record_type.key)
        used_suffixes = {TOKENS, _SHARES, _FORMAT_1_INDEX, *_SYNC_SUFFIXES, *_HISTORY_SUFFIXES}
        for name in [*(field.name for field in record_type.nested_fields), *record_type.lists]:
            if name in used_suffixes or not name.isidentifier():
                raise TypeError(
                    f"{record_type.name}.{name} cannot have a key: its name is reserved, already "
                    "in use or not an identifier. Rename it."
                )
            used_suffixes.add(name)
