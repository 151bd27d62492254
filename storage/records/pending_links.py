"""Pending links: nullable references that were cleared because their target is in the trash.

Each target has a sorted set of them, which a restore of the target drains. A merge adds a **moved
link** to its source's set for each reference that it moves, so the same restore undoes the merge.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from salesgraph.concurrency import gather_eagerly
from salesgraph.storage.cache.readers import ENTRIES, MAX_MEMBERS_PER_READ, IndexRead, Reader
from salesgraph.storage.history.entries import RecordKey
from salesgraph.storage.model import keys
from salesgraph.storage.model.traits import ReferenceKind
from salesgraph.storage.model.types import RecordType
from salesgraph.storage.transactions.loading import load_member_range
from salesgraph.storage.transactions.read_transaction import ReadTransaction
from salesgraph.storage.transactions.write_transaction import WriteTransaction

# Returns the members of a short sorted set, or the length of a long one.
_LINKS_READER = Reader("list", list[str] | int | None, lambda reply: reply or [], cost=2)
_MOVED_SEPARATOR = ">"


class PendingLink(NamedTuple):
    """The cleared or moved reference `field_name` from `referrer` to the trashed `target`."""

    target: RecordKey
    referrer: RecordKey
    field_name: str
    # The referrer's version when the field was cleared, or 0 if that was not recorded.
    version: int
    is_moved: bool = False
    # The new target of a moved link. None if the merge cleared the field to prevent a cycle.
    moved_to: RecordKey | None = None

    @classmethod
    def parse_member(cls, target: RecordKey, member: str) -> Self:
        link_text, separator, moved_member = member.partition(_MOVED_SEPARATOR)
        referrer_member, field_name, version = link_text.rsplit(" ", 2)
        referrer = RecordKey.parse_member(referrer_member)
        moved_to = RecordKey.parse_member(moved_member) if moved_member else None
        return cls(target, referrer, field_name, int(version), bool(separator), moved_to)

    @property
    def key(self) -> str:
        return keys.get_pending_links_key(*self.target)

    @property
    def member(self) -> str:
        link_text = f"{self.referrer.member} {self.field_name} {self.version}"
        if not self.is_moved:
            return link_text
        return link_text + _MOVED_SEPARATOR + (self.moved_to.member if self.moved_to else "")


def can_have_links(record_type: RecordType) -> bool:
    """Return whether a record of `record_type` can be the target of a pending link."""
    return any(
        reference.field.nullable and reference.kind is not ReferenceKind.PARENT
        for reference in record_type.lists.values()
    )


async def load_links(
    snapshot: ReadTransaction, targets: Sequence[RecordKey], max_count: int
) -> tuple[list[PendingLink], list[RecordKey]]:
    """Return at most `max_count` pending links of `targets`, and the targets that have more."""
    targets = [target for target in targets if can_have_links(snapshot.model.get_type(target.id))]
    replies = await snapshot.load(
        _LINKS_READER, [keys.get_pending_links_key(*target) for target in targets]
    )
    reads = []
    unfinished_targets = []
    for target, reply in zip(targets, replies):
        link_count = reply if isinstance(reply, int) else len(reply)
        if link_count > max_count:
            unfinished_targets.append(target)
        if read_count := min(link_count, max_count):
            reads.append(_read_links(snapshot, target, reply, read_count))
            max_count -= read_count
    return [link for batch in await gather_eagerly(reads) for link in batch], unfinished_targets


async def _read_links(
    snapshot: ReadTransaction, target: RecordKey, reply: list[str] | int, link_count: int
) -> list[PendingLink]:
    if isinstance(reply, int):
        links_key = keys.get_pending_links_key(*target)
        if link_count > MAX_MEMBERS_PER_READ:
            members = await load_member_range(snapshot, links_key, limit=link_count)
        else:
            index_read = IndexRead("entries", (links_key,), ("-", "+"), link_count)
            (members,) = await snapshot.load(ENTRIES, [index_read])
    else:
        members = reply
    return [PendingLink.parse_member(target, member) for member in members[:link_count]]


def store_links(transaction: WriteTransaction, links: Iterable[PendingLink]) -> None:
    arguments_by_key: dict[str, list[str]] = {}
    for link in links:
        arguments_by_key.setdefault(link.key, []).extend(("0", link.member))
    for key, arguments in arguments_by_key.items():
        transaction.commands.add_variadic("ZADD", key, arguments)
