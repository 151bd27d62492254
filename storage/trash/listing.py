"""Finds trashed records by id, `externalId` or parent, and lists a caller's deletions."""

from collections.abc import Sequence
from itertools import compress

from salesgraph.storage.cache import readers
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.history.trashed_records import (
    TRASHED_READER,
    TrashedRecord,
    compute_visibility,
    load_trashed,
    parse_root_key,
)
from salesgraph.storage.model import keys
from salesgraph.storage.model.access_policy import Access
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions import loading
from salesgraph.storage.transactions.read_transaction import ReadTransaction

# A page ends early after this many deletions are scanned, since the caller may see few of them.
DELETIONS_PER_READ = 200
READS_PER_PAGE = 50
# Sorts after every member, because members start with a digit or a lowercase letter.
_MAX_MEMBER = "~"


async def load_by_id(snapshot: ReadTransaction, record_id: str) -> list[TrashedRecord]:
    """Return the trashed records that had `record_id`, most recently deleted first."""
    (by_seq,) = await snapshot.load(TRASHED_READER, [keys.get_trashed_key(record_id)])
    return sorted(by_seq.values(), key=lambda trashed: trashed.logical_timestamp, reverse=True)


async def load_by_ids(snapshot: ReadTransaction, record_ids: Sequence[str]) -> list[TrashedRecord]:
    """Return every deleted record that had one of `record_ids`."""
    trashed_hashes = await snapshot.load(
        TRASHED_READER, [keys.get_trashed_key(record_id) for record_id in record_ids]
    )
    return [trashed for by_seq in trashed_hashes for trashed in by_seq.values()]


async def load_by_external_ids(
    snapshot: ReadTransaction, external_ids: Sequence[tuple[RecordType, str]]
) -> list[TrashedRecord]:
    """Return every deleted record that has one of these types and `externalId`s."""
    index_keys = [keys.get_trashed_external_id_key(*pair) for pair in external_ids]
    member_lists = await loading.load_list_ids(snapshot, index_keys)
    record_keys = [RecordKey.parse_member(member) for members in member_lists for member in members]
    return [trashed for trashed in await load_trashed(snapshot, record_keys) if trashed]


async def load_descendants(
    snapshot: ReadTransaction, parents: Sequence[RecordKey], root_member: str | None = None
) -> list[TrashedRecord]:
    """Return the trashed descendants of `parents`, parents first.

    If `root_member` is set, return only those that were deleted together with that root.
    """
    descendants: list[TrashedRecord] = []
    while parents:
        level = [
            trashed
            for trashed in await load_children(snapshot, parents)
            if root_member in (None, trashed.root_member)
        ]
        descendants += level
        parents = [trashed.record_key for trashed in level]
    return descendants


async def load_children(
    snapshot: ReadTransaction, parents: Sequence[RecordKey]
) -> list[TrashedRecord]:
    possible_parents = [parent for parent in parents if snapshot.model.get_type(parent.id).children]
    list_keys = [keys.get_trashed_children_key(*parent) for parent in possible_parents]
    # A member is a logical timestamp followed by a record's member. The reader strips the former.
    member_lists = await loading.load_list_ids(snapshot, list_keys)
    child_keys = [RecordKey.parse_member(member) for members in member_lists for member in members]
    return [trashed for trashed in await load_trashed(snapshot, child_keys) if trashed]


async def load_restorable_page(
    snapshot: ReadTransaction, access: Access, before: str | None, page_size: int
) -> tuple[list[TrashedRecord], str | None]:
    """Return the roots of the deletions that the caller may restore, newest first.

    The page starts after the member `before`, or at the newest deletion if it is None. Also return
    the `before` of the next page, or None for the last page.
    """
    now = snapshot.org_cache.clock.now()
    restorable_roots: list[TrashedRecord] = []
    last_member = before
    for _ in range(READS_PER_PAGE):
        members = await _load_newest_members(snapshot, last_member, DELETIONS_PER_READ)
        roots = await load_trashed(snapshot, [parse_root_key(member) for member in members])
        unexpired_roots = [
            root
            for root in roots
            if root and not root.is_expired(now) and (access.is_admin or not root.merge)
        ]
        visibility = await compute_visibility(snapshot, access, unexpired_roots)
        restorable_roots += compress(unexpired_roots, visibility)
        if len(restorable_roots) > page_size:
            if not page_size:
                return [], before or _MAX_MEMBER
            return restorable_roots[:page_size], restorable_roots[page_size - 1].deletion_member
        has_expired = any(root and root.is_expired(now) for root in roots)
        if len(members) < DELETIONS_PER_READ or has_expired:
            return restorable_roots, None
        last_member = members[-1]
    return restorable_roots, last_member


async def _load_newest_members(
    snapshot: ReadTransaction, before: str | None, limit: int
) -> list[str]:
    start = "+" if before is None else "(" + before
    index_read = readers.IndexRead("entries", (keys.TRASH,), (start, "-", "REV"), limit)
    members: list[str] = (await snapshot.load(readers.ENTRIES, [index_read]))[0]
    return members
