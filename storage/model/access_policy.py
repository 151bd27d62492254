"""The access policy: which records a caller can read and write, and which partitions list them.

A partition determines where a record's index entries are stored. It is the rep who owns the
record's initiative, or else the org. The records of an initiative that has collaborators are also
listed under its share: a secondary partition for callers who cannot read the owner's partition.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from salesgraph.storage.model.records import ORG, Record
from salesgraph.storage.model.traits import AuthorRights
from salesgraph.storage.model.types import RecordType


class WriteAction(Enum):
    """The operation that a write is authorized for."""

    # Create, update, or move within an initiative or into one.
    WRITE = auto()
    # Delete or restore.
    DELETE = auto()
    MOVE_OUT = auto()


class RecordOwnership(NamedTuple):
    """The attributes of a record that determine who can write it."""

    record_type: RecordType
    # The rep who owns the record's root ancestor, which may be the record itself.
    owner_id: str | None
    share: str | None
    author_id: str | None
    created_at: int


class Access:
    """One caller's read and write permissions."""

    __slots__ = (
        "_readable_partitions",
        "_rep_and_share_partitions",
        "_shares_by_owner",
        "is_admin",
        "joined_at",
        "rep_id",
        "rep_ids",
        "shares",
        "write_types",
    )

    def __init__(
        self,
        rep_id: str | None,
        rep_ids: Iterable[str],
        is_admin: bool = False,
        joined_at: int = 0,
        shares: Mapping[str, str] | None = None,
        write_types: frozenset[str] | None = None,
    ) -> None:
        self.rep_id = rep_id
        self.is_admin = is_admin
        # For a scoped token, the keys of the only types that it may write, even as an admin.
        self.write_types = write_types
        # Records created under `rep_id` before this time belong to a deleted rep with the same id.
        self.joined_at = joined_at
        # The caller and all direct and indirect reports. For an admin, every rep.
        self.rep_ids = tuple(sorted(rep_ids))
        # The owner of each share that those reps have in other reps' initiatives.
        self.shares = shares or {}
        self._rep_and_share_partitions = (*self.rep_ids, *sorted(self.shares))
        self._shares_by_owner: dict[str, list[str]] = {}
        for share in sorted(self.shares):
            self._shares_by_owner.setdefault(self.shares[share], []).append(share)
        self._readable_partitions = frozenset(self._rep_and_share_partitions)
        if rep_id:
            self._readable_partitions |= {ORG}

    def get_partitions(self, record_type: RecordType) -> tuple[str, ...]:
        """Return the ordered partitions that list each readable `record_type` record once."""
        if record_type.is_shareable:
            return self._rep_and_share_partitions
        if record_type.is_private:
            return self.rep_ids
        return (ORG,)

    def get_owned_partitions(self, rep_ids: Iterable[str], record_type: RecordType) -> list[str]:
        """Return the subset of `get_partitions` whose records are owned by `rep_ids`."""
        partitions = []
        for rep_id in rep_ids:
            if self.can_read(rep_id):
                partitions.append(rep_id)
            elif record_type.is_shareable:
                partitions += self._shares_by_owner.get(rep_id, ())
        return partitions

    def get_index_partitions(self, partitions: tuple[str, ...]) -> tuple[str, ...]:
        """Return the partitions whose indexes cover the records in `partitions`.

        A share has no indexes, so it maps to its owner, whose indexes also contain other records.
        """
        if not self.shares:
            return partitions
        if partitions is self._rep_and_share_partitions:
            return (*self.rep_ids, *self._shares_by_owner)
        return tuple(
            dict.fromkeys(self.shares.get(partition, partition) for partition in partitions)
        )

    def has_partition(self, partition: str) -> bool:
        """Return whether `get_partitions` can include `partition`.

        It never includes a deleted rep's partition, even for an admin.
        """
        return partition in self._readable_partitions

    def can_read(self, partition: str, share: str | None = None) -> bool:
        """Return whether the caller can read the records that have this `partition` and `share`."""
        return (
            self.is_admin
            or partition in self._readable_partitions
            or share in self._readable_partitions
        )

    def get_if_readable(self, record: Record | None) -> Record | None:
        """Return `record`, or None if the caller cannot read it."""
        if record is not None and self.can_read(record.partition, record.share_key):
            return record
        return None

    def filter_readable(self, records: Iterable[Record | None]) -> list[Record]:
        """Return the readable `records`. It inlines `can_read` to avoid a call per record."""
        if self.is_admin:
            return [record for record in records if record is not None]
        readable_partitions = self._readable_partitions
        return [
            record
            for record in records
            if record is not None
            and (record.partition in readable_partitions or record.share_key in readable_partitions)
        ]

    def has_owner_rights(self, owner_id: str | None) -> bool:
        """Return whether the caller has the rights of `owner_id`. If None, only an admin has."""
        return self.is_admin or owner_id in self.rep_ids

    def get_denial_reason(self, action: WriteAction, ownership: RecordOwnership) -> str | None:
        """Return the reason why the caller may not perform `action`, or None if it is allowed."""
        if self.is_admin:
            return None
        record_type, owner_id, share, author_id, created_at = ownership
        is_author = author_id == self.rep_id and created_at >= self.joined_at
        if record_type.author_rights is AuthorRights.CAN_WRITE and is_author:
            return None
        if record_type.author_rights is AuthorRights.EXCLUSIVE and not is_author:
            return f"Only its author and admins may write this {record_type.key}."
        if not record_type.owner_can_write:
            if owner_id != self.rep_id and self.has_owner_rights(owner_id):
                return None
            return f"Only the managers of {owner_id} and admins may write this {record_type.key}."
        if self.has_owner_rights(owner_id):
            return None
        if owner_id is None:
            return f"Only an admin may write this {record_type.key}."
        message_prefix = f"Only {owner_id}, their managers and admins may"
        if share not in self.shares or record_type.parent is None:
            return f"{message_prefix} write this {record_type.key}."
        if action is WriteAction.MOVE_OUT:
            return f"{message_prefix} move a record out of this initiative."
        if action is WriteAction.DELETE and not record_type.collaborators_can_delete:
            return f"{message_prefix} delete this {record_type.key}."
        return None

    def can_change_collaborators(
        self, owner_ids: Iterable[str], added_ids: set[str], removed_ids: set[str]
    ) -> bool:
        """Return whether the caller can change the collaborators of an initiative.

        That needs the rights of one of its `owner_ids`, except that callers can remove themselves.
        """
        if any(self.has_owner_rights(owner_id) for owner_id in owner_ids):
            return True
        return not added_ids and removed_ids == {self.rep_id}

    def apply_ownership_transfer(
        self, share: str, owner_id: str, collaborator_ids: list[str]
    ) -> Access:
        """Return the caller's access after an initiative is transferred to `owner_id`.

        A caller who can read one of `collaborator_ids` retains the initiative through `share`.
        """
        if self.has_owner_rights(owner_id):
            return self
        if self._readable_partitions.isdisjoint(collaborator_ids):
            return self
        return self.replace_shares({**self.shares, share: owner_id})

    def replace_shares(self, shares: Mapping[str, str]) -> Access:
        """Return a copy that has `shares`."""
        return Access(
            self.rep_id, self.rep_ids, self.is_admin, self.joined_at, shares, self.write_types
        )

    def is_in_scope(self, record_type: RecordType) -> bool:
        """Return whether `write_types` permits writes to `record_type`."""
        return self.write_types is None or record_type.key in self.write_types

    def can_manage_tokens(self, rep_id: str) -> bool:
        return self.is_admin or rep_id == self.rep_id


# The access of CLI commands. Whoever runs them has the Redis credentials, and is fully trusted.
OPERATOR = Access(None, (), is_admin=True)
# The access of a caller whose own write has just revoked it.
NOBODY = Access(None, ())
