"""An import whose process is killed, or whose file is damaged."""

import json
import os
import subprocess
from contextlib import suppress
from functools import partial
from itertools import count
from random import Random

import pytest

from salesgraph.demo import generate_demo_lines
from salesgraph.errors import BadInputError, IncompleteOrgError, UnknownOrgError
from tests.support.fork_server import ForkedProcess
from tests.support.harness import COMMAND, RedisServer, build_environment, run_cli, run_cli_in_process, wait_until
from tests.support.in_process_server import InProcessServer
from tests.support.proxy import Proxy


def encode_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_killed_import_completes_on_rerun(tmp_path):
    records = [{"id": f"customer:{number}x", "name": "C"} for number in range(2600)]
    (file := tmp_path / "many.jsonl").write_text(encode_jsonl(records))
    arguments = ("import", file, "--org", "acme", "--create")
    with RedisServer(tmp_path) as redis, Proxy(redis.port) as proxy:
        # An import reads the records that it creates only if the org exists.
        (org_file := tmp_path / "org.jsonl").write_text(encode_jsonl([{"id": "org:1", "name": "Acme"}]))
        run_cli_in_process("import", org_file, *arguments[2:], redis_url=redis.url)
        # Later batches commit while the second is blocked, which leaves a gap. It is blocked at its read,
        # because its commit may share a round trip with those of both other writers.
        with proxy.hold_request("customer:700x") as trap:
            trap.should_drop = True
            process = subprocess.Popen(
                [COMMAND, *arguments], env=build_environment(redis_url=proxy.url, redis_timeout=60)
            )
            try:
                wait_until(lambda: redis.client.exists("{acme}:customer:1700x"), "a later batch")
            finally:
                process.kill()
                process.wait()
        assert not redis.client.exists("{acme}:customer:700x")

        run_cli(*arguments, redis_url=redis.url)

        exported = run_cli("export", "--org", "acme", redis_url=redis.url).stdout.splitlines()
        assert [json.loads(line)["id"] for line in exported[1:]] == [record["id"] for record in records]
        run_cli_in_process("check", "--org", "acme", redis_url=redis.url)


def run_and_kill(arguments, proxy, commit_index):
    """Run a command through `proxy`, and send it SIGKILL while its commit `commit_index` is in flight."""
    commit_indexes = count()
    with open(os.devnull, "r+") as null_file:
        streams = {"stdin": null_file, "stdout": null_file, "stderr": null_file}
        with proxy.before_each_request(lambda: next(commit_indexes) == commit_index and process.kill(), "sync_changes"):
            process = ForkedProcess(
                [COMMAND, *map(str, arguments)], env=build_environment(redis_url=proxy.url), **streams
            )
            return process.wait()


def generate_export(command, file):
    file.write_text(encode_jsonl(generate_demo_lines()))
    command("import", file, "--org", "source", "--create")
    command("export", "--org", "source", "--output", file)
    return file.read_bytes()


@pytest.mark.parametrize("round_count", [2, pytest.param(25, marks=pytest.mark.slow)])
def test_org_of_a_killed_import_is_never_served_and_a_rerun_finishes_it(tmp_path, round_count):
    random = Random(25)
    file, copy_file = tmp_path / "export.jsonl", tmp_path / "copy.jsonl"
    with (
        RedisServer(tmp_path) as redis,
        Proxy(redis.port) as proxy,
        InProcessServer(tmp_path, redis_url=redis.url) as server,
    ):
        command = partial(run_cli_in_process, redis_url=redis.url)
        content = generate_export(command, file)
        for round_index in range(round_count):
            slug = f"copy{round_index}"
            arguments = ("import", file, "--org", slug, "--create")
            for _ in range(2):
                # A first run has at least ten commits. A second one may finish, or be killed in its last.
                run_and_kill(arguments, proxy, random.randrange(8))
                try:
                    token = command("token", "create", "--org", slug, "--rep", "rep:1").stdout.strip()
                except IncompleteOrgError, UnknownOrgError:
                    token = f"sg_{slug}_{'a' * 16}_{'a' * 48}"
                    error = server.client(token).get_error("{ viewer { id } }")
                    assert "salesgraph import" in error["message"] or not redis.client.exists(f"{{{slug}}}:org:1")
                else:
                    command("export", "--org", slug, "--output", copy_file)
                    assert copy_file.read_bytes() == content
            command(*arguments)
            command("export", "--org", slug, "--output", copy_file)
            assert copy_file.read_bytes() == content
            command("check", "--org", slug)


@pytest.mark.parametrize("round_count", [3, pytest.param(100, marks=pytest.mark.slow)])
def test_truncated_or_corrupt_export_changes_nothing(tmp_path, round_count):
    random = Random(25)
    file = tmp_path / "export.jsonl"
    with RedisServer(tmp_path) as redis:
        command = partial(run_cli_in_process, redis_url=redis.url)
        content = generate_export(command, file)
        key_count = redis.client.dbsize()
        for _ in range(round_count):
            offset = random.randrange(len(content) - 1)
            line_start = content.rfind(b"\n", 0, offset) + 1
            for invalid_content in (
                content[:offset],
                content[:line_start],
                content[:offset] + bytes(512) + content[offset + 512 :],
                content[:offset] + b"\xff" + content[offset + 1 :],
            ):
                file.write_bytes(invalid_content)
                with suppress(BadInputError):
                    assert command("import", file, "--org", "copy", "--create", check=False).exit_code == 1
                assert redis.client.dbsize() == key_count
