"""Finds inconsistencies between an org's records, links and indexes, and repairs derived data.

It runs concurrently with a live server. A finding is reported only if its snapshot is still valid,
and an ordinary commit repairs it. So a write in progress is never mistaken for corruption.
"""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from itertools import batched, chain

import msgspec
from redis.exceptions import ResponseError

from salesgraph.errors import ApiError
from salesgraph.storage.cache import readers
from salesgraph.storage.cache.org_cache import Commit
from salesgraph.storage.cache.readers import IndexRead
from salesgraph.storage.maintenance import inspections
from salesgraph.storage.maintenance.index_builder import build_indexes
from salesgraph.storage.maintenance.inspections import Finding, Inspection
from salesgraph.storage.model import indexes, keys
from salesgraph.storage.model.access_policy import OPERATOR
from salesgraph.storage.model.keys import KeyKind
from salesgraph.storage.query.columnar.snapshot_store import delete_snapshots
from salesgraph.storage.query.indexes import ranges
from salesgraph.storage.query.indexes.ranges import IndexRange
from salesgraph.storage.transactions.batching import BatchTooLargeError, BatchUsage
from salesgraph.storage.transactions.catalog import load_catalog
from salesgraph.storage.transactions.org_store import OrgStore
from salesgraph.storage.transactions.write_transaction import WriteTransaction

ITEMS_PER_BATCH = 500
INDEXES_PER_READ = 5000
SUBTREES_PER_BATCH = 20
# These keys cannot be derived from the live records.
_UNINSPECTED_KINDS = (KeyKind.METADATA, KeyKind.EXPIRING, KeyKind.HISTORY, KeyKind.ERASURE)

# Inspects a batch of items, which are either keys or the members of one index.
type Inspector = Callable[[Inspection, Sequence[str]], Awaitable[None]]


class ConsistencyChecker:
    """One run of `salesgraph check` on the org `slug`."""

    def __init__(
        self, database: OrgStore, slug: str, repair: bool, report_progress: Callable[[int], None]
    ) -> None:
        self.database = database
        self.slug = slug
        self.repair = repair
        self.report_progress = report_progress
        self.record_count = 0
        # The org's keys: records by record type key, and other keys by their expected Redis type.
        self._ids_by_type: dict[str, set[str]] = {key: set() for key in database.model.types}
        self._keys_by_redis_type: dict[str, set[str]] = {"hash": set(), "zset": set(), "set": set()}
        self._sync_set_keys: set[str] = set()
        self._size_keys: set[str] = set()
        self._alias_keys: set[str] = set()
        # What the inspected records account for: the member count of each index, and other hashes.
        self._expected_member_counts: Counter[str] = Counter()
        self._expected_hash_keys: set[str] = set()
        # The keys written during the check, whose member counts are unreliable. None means all.
        self._written_keys: set[str] | None = set()
        self._last_seen_commit: Commit

    async def iter_findings(self) -> AsyncIterator[Finding]:
        """Run the check and yield each finding. If `repair` is set, also commit the repairs."""
        catalog = await load_catalog(await self.database.begin_read(self.slug))
        catalog.require_compatible_model()
        if self.repair:
            await build_indexes(self.database, self.slug)
        self._last_seen_commit = (await self.database.begin_read(self.slug)).at_commit
        await self._scan_keys()
        async for inspector, items in self._iter_phases():
            for start in range(0, len(items), ITEMS_PER_BATCH):
                batch = items[start : start + ITEMS_PER_BATCH]
                for finding in await self._inspect_batch(inspector, batch):
                    yield finding
                self.report_progress(len(batch))
        if self.repair:
            # They may reflect damaged data, and a repair is not recorded in the sync sets.
            org_cache = self.database.get_org_cache(self.slug)
            await delete_snapshots(org_cache, self.database.model.listable_types)

    async def _scan_keys(self) -> None:
        model = self.database.model
        async for batch in self.database.scan_keys(self.slug):
            for key in batch:
                record_type = model.find_type(key)
                if record_type:
                    self._ids_by_type[record_type.key].add(key)
                    continue
                kind = keys.classify_key(key, model.types).kind
                if kind is KeyKind.SYNC:
                    self._sync_set_keys.add(key)
                elif kind is KeyKind.ALIAS:
                    self._alias_keys.add(key)
                elif key.startswith(keys.SIZE_PREFIX):
                    self._size_keys.add(key)
                elif kind not in _UNINSPECTED_KINDS:
                    redis_type = inspections.get_expected_redis_type(key, model)
                    self._keys_by_redis_type[redis_type].add(key)
        self.record_count = sum(len(ids) for ids in self._ids_by_type.values())

    async def _iter_phases(self) -> AsyncIterator[tuple[Inspector, list[str]]]:
        """Yield each inspector with its items. Later phases skip what earlier ones account for."""
        all_keys = chain(
            [keys.META],
            self._sync_set_keys,
            self._size_keys,
            self._alias_keys,
            *self._ids_by_type.values(),
            *self._keys_by_redis_type.values(),
        )
        yield inspections.inspect_redis_types, list(all_keys)
        yield inspections.inspect_cursor_secret, [keys.META]
        for key, record_type in self.database.model.types.items():
            yield partial(inspections.inspect_records, record_type), sorted(self._ids_by_type[key])
        yield inspections.inspect_aliases, sorted(self._alias_keys)
        other_hash_keys = self._keys_by_redis_type["hash"] - self._expected_hash_keys
        yield inspections.inspect_other_hashes, sorted(other_hash_keys)
        for structure, redis_type in (indexes.SORTED, "zset"), (indexes.SET, "set"):
            index_keys = sorted(self._keys_by_redis_type[redis_type])
            async for key, members in self._iter_suspect_indexes(structure, index_keys):
                yield partial(inspections.inspect_index_members, structure, key), members
        yield inspections.inspect_collaborators, sorted(self._ids_by_type["initiative"])
        for size_keys in batched(sorted(self._size_keys), SUBTREES_PER_BATCH, strict=False):
            yield inspections.inspect_subtree_sizes, list(size_keys)

    async def _inspect_batch(self, inspector: Inspector, items: list[str]) -> list[Finding]:
        """Inspect and repair `items`. Bisect a batch that is undecodable, large or changing."""

        async def run_inspection(transaction: WriteTransaction) -> Inspection:
            inspection = Inspection(transaction, await load_catalog(transaction.snapshot))
            await inspector(inspection, items)
            return inspection

        try:
            inspection = await self._inspect_consistently(
                run_inspection, is_single_item=len(items) == 1
            )
        except BatchTooLargeError:
            inspection = None
        except (msgspec.DecodeError, UnicodeDecodeError, ResponseError) as error:
            if isinstance(error, ResponseError) and "WRONGTYPE" not in str(error):
                raise
            if len(items) == 1:
                description = f"the value, or one that it refers to, cannot be decoded: {error}"
                return [Finding(items[0], description, False)]
            inspection = None
        if inspection is None:
            midpoint = len(items) // 2
            first_half_findings = await self._inspect_batch(inspector, items[:midpoint])
            return first_half_findings + await self._inspect_batch(inspector, items[midpoint:])
        if self.repair and any(finding.is_repairable for finding in inspection.findings):
            inspection = await self.database.write(self.slug, run_inspection)
        self._expected_member_counts.update(inspection.verified_index_keys)
        self._expected_hash_keys.update(inspection.expected_hash_keys)
        return inspection.findings

    async def _inspect_consistently(
        self,
        run_inspection: Callable[[WriteTransaction], Awaitable[Inspection]],
        is_single_item: bool,
    ) -> Inspection | None:
        """Return the inspection, or None if a concurrent write invalidated it.

        A single item cannot be bisected, so it is retried instead.
        """
        snapshot = await self.database.begin_read(
            self.slug, BatchUsage(is_enforced=not is_single_item)
        )
        try:
            inspection = await run_inspection(WriteTransaction(snapshot, OPERATOR))
            if not (inspection.findings and snapshot.is_stale):
                return inspection
        except Exception as error:
            if isinstance(error, ApiError) or not snapshot.is_stale:
                raise
        if not is_single_item:
            return None

        def inspect_in_write(outer_transaction: WriteTransaction) -> Awaitable[Inspection]:
            return run_inspection(WriteTransaction(outer_transaction.snapshot, OPERATOR))

        # Only a write can take a lease that blocks other writers. The outer transaction is empty.
        return await self.database.write(self.slug, inspect_in_write)

    def _track_written_keys(self, head: Commit) -> None:
        for commit in self._last_seen_commit.iter_until(head):
            if commit.keys is None:
                self._written_keys = None
            elif self._written_keys is not None:
                self._written_keys.update(commit.keys)
        self._last_seen_commit = head

    async def _iter_suspect_indexes(
        self, structure: str, index_keys: list[str]
    ) -> AsyncIterator[tuple[str, list[str]]]:
        """Yield the key and members of each index that may have orphaned members."""
        for start in range(0, len(index_keys), INDEXES_PER_READ):
            batch = index_keys[start : start + INDEXES_PER_READ]
            snapshot = await self.database.begin_read(self.slug)
            reads = [IndexRead("length", (key,), (structure,)) for key in batch]
            member_counts = await snapshot.load(readers.LENGTH, reads)
            self._track_written_keys(snapshot.at_commit)
            for key, member_count in zip(batch, member_counts):
                is_unchanged = self._written_keys is not None and key not in self._written_keys
                has_expected_count = member_count == self._expected_member_counts[key]
                if member_count == 0 or (is_unchanged and has_expected_count):
                    continue
                is_sorted = structure == indexes.SORTED
                full_range = IndexRange(key) if is_sorted else IndexRange(key, None)
                scan = snapshot.begin_scan()
                members = await ranges.load_range_members(scan, full_range, member_count)
                yield key, sorted(set(members))
