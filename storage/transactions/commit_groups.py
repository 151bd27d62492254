"""Group commit: the concurrent commits of one org share a call of `commit.lua`.

Each commit is validated, applied and logged separately. The group shares the round trip, the flush
to disk, the script's set-up and the log entries in the reply.
"""

import asyncio
from typing import Any

from msgspec import Struct

from salesgraph.storage.cache.org_cache import Commit, OrgCache
from salesgraph.storage.redis.server import Script

# These limit how long one call blocks Redis. A commit with a larger plan is sent alone.
MAX_GROUP_COMMITS = 16
MAX_GROUPED_PLAN_BYTES = 8192

# A commit's id, plan, read keys and written keys. See `commit.lua`.
type CommitArguments = tuple[str, bytes, str, str]


class CommitReply(Struct):
    """The reply of `commit.lua` to all commits of a group."""

    status: bytes
    head: bytes
    # The position and the written keys of each commit after the group's position.
    log: list[bytes]
    # For each commit id, b"leased" or the error that prevented the commit.
    rejections: dict[bytes, bytes | Exception]
    # Whether an earlier attempt, whose reply was lost, may have applied some of the commits.
    may_be_resent: bool


class _CommitGroup:
    """The commits that one event loop iteration submits with the same `script` and `since`."""

    __slots__ = ("members", "task")

    def __init__(self, org_cache: OrgCache, script: Script, since: Commit) -> None:
        self.members: dict[asyncio.Future[CommitReply], CommitArguments] = {}
        self.task = asyncio.create_task(self._send(org_cache, script, since))

    async def _send(self, org_cache: OrgCache, script: Script, since: Commit) -> None:
        if org_cache.open_commit_groups.get((script, since)) is self:
            del org_cache.open_commit_groups[script, since]
        arguments: list[str | bytes] = []
        for future, commit_arguments in self.members.items():
            if not future.cancelled():
                arguments += commit_arguments
        try:
            reply = await _call_script(org_cache, script, since, *arguments)
        except Exception as error:
            for future in self.members:
                if not future.done():
                    future.set_exception(error)
        else:
            for future in self.members:
                if not future.done():
                    future.set_result(reply)


async def send_commit(
    org_cache: OrgCache, script: Script, since: Commit, arguments: CommitArguments
) -> CommitReply:
    """Send a commit whose read set is valid at `since`, and apply the reply's log to `org_cache`.

    If no other commit is in flight, it is sent immediately, so that Redis is not left idle.
    """
    if not org_cache.commit_call_count or len(arguments[1]) > MAX_GROUPED_PLAN_BYTES:
        return await _call_script(org_cache, script, since, *arguments)
    # The group's task has the context, and so the start time, of only its first request.
    org_cache.redis.raise_if_timed_out(org_cache.head_key)
    group = org_cache.open_commit_groups.get((script, since))
    if group is None or len(group.members) == MAX_GROUP_COMMITS:
        group = org_cache.open_commit_groups[script, since] = _CommitGroup(org_cache, script, since)
    future: asyncio.Future[CommitReply] = asyncio.Future()
    group.members[future] = arguments
    return await future


async def _call_script(
    org_cache: OrgCache, script: Script, since: Commit, *arguments: str | bytes
) -> CommitReply:
    redis = org_cache.redis
    command = org_cache.build_script_command(script, since, *arguments)
    failed_attempts = redis.failed_attempts
    org_cache.commit_call_count += 1
    try:
        (reply,) = await redis.call(org_cache.head_key, command, durable=True)
    finally:
        org_cache.commit_call_count -= 1
    org_cache.apply_log(since, reply)
    rejections: dict[bytes, Any] = dict(reply[3:])
    may_be_resent = failed_attempts != redis.failed_attempts
    return CommitReply(reply[0], reply[1], reply[2], rejections, may_be_resent)
