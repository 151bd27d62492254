"""One Redis and a few servers for the whole session. Each test gets a new org."""

import gc
import os
import sys
from contextlib import ExitStack

import pytest

from salesgraph.storage.maintenance import column_snapshots
from salesgraph.storage.model import keys
from tests.support.clock import ControlledClock
from tests.support.fork_server import GC_THRESHOLDS, enable_forking
from tests.support.harness import Org, RedisServer, connect_redis
from tests.support.in_process_server import InProcessServer

# For each `Settings()` in this process. `harness.build_environment` does the same for subprocesses.
for name in [name for name in os.environ if name.startswith("SALESGRAPH_")]:
    del os.environ[name]
os.environ["SALESGRAPH_ALLOW_DELAYED_PERSISTENCE"] = "true"

CACHE_SIZES_MB = {"cached": 256, "uncached": 0, "tiny-cache": 0.02}


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("cache_matrix"):
        metafunc.parametrize("cache_mb", CACHE_SIZES_MB.values(), ids=list(CACHE_SIZES_MB))


def pytest_configure():
    # Most servers run in this process, where frequent garbage collection takes a fifth of the time.
    gc.set_threshold(*GC_THRESHOLDS)
    # An in-process server's periodic calls would appear in the tests that count or intercept Redis calls.
    column_snapshots.STARTUP_DELAY_SECONDS = 86_400


def pytest_sessionfinish():
    """Spare pytest's final garbage collections from traversing the caches of every server."""
    gc.freeze()


def pytest_collection_finish():
    enable_forking()
    gc.freeze()
    # A server thread reacquires the GIL after each socket call, and by default waits 5 ms for a busy thread.
    sys.setswitchinterval(0.0005)


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """TEST_REDIS_URL names a deployment that an outer test has started, such as a cluster."""
    if url := os.environ.get("TEST_REDIS_URL"):
        yield url
    else:
        with RedisServer(tmp_path_factory.mktemp("redis")) as server:
            yield server.url


@pytest.fixture(scope="session")
def serve(redis_url, tmp_path_factory):
    """A function that returns the session's in-process server for the given settings, starting it on first use."""
    servers = {}
    with ExitStack() as stack:

        def get_server(**settings):
            key = tuple(sorted(settings.items()))
            if key not in servers:
                log_directory = tmp_path_factory.mktemp("serve")
                servers[key] = stack.enter_context(InProcessServer(log_directory, redis_url=redis_url, **settings))
            return servers[key]

        yield get_server
    for server in servers.values():
        assert "Traceback" not in server.log_path.read_text(), server.log_path.read_text()


@pytest.fixture
def cache_mb():
    """The `cache_matrix` marker overrides this with each value in `CACHE_SIZES_MB`."""
    return CACHE_SIZES_MB["cached"]


@pytest.fixture
def server(serve, cache_mb):
    return serve(cache_mb=cache_mb)


@pytest.fixture(scope="session")
def shared_redis(redis_url):
    with connect_redis(redis_url) as client:
        yield client


@pytest.fixture
def org(server, shared_redis):
    """A new org. Teardown unregisters it so that servers started later do not run maintenance on it."""
    org = Org(server)
    yield org
    shared_redis.hdel(keys.ORG_REGISTRY, org.slug)


@pytest.fixture
def clock(monkeypatch):
    """The clock of every in-process server. It follows the real time until `set_time` or `advance` is called."""
    return ControlledClock(monkeypatch)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    """A module-scoped Redis server, in which tests may read and modify any key."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="module")
def direct_server(redis):
    """A worker that connects directly to the module-scoped Redis."""
    with InProcessServer(redis.directory, redis_url=redis.url) as server:
        yield server
