"""The cache of parsed Authorization headers."""

import asyncio

from salesgraph import Settings
from salesgraph.auth import bearer


def test_cache_of_parsed_headers_is_bounded_in_count_and_size(monkeypatch):
    monkeypatch.setattr(bearer, "MAX_CACHED_CREDENTIALS", 3)
    parser = bearer.CredentialParser(Settings())

    async def parse_headers():
        for index in range(10):
            token = f"sg_org{index}_{index:016x}_{index:048x}"
            header = f"Bearer {token}"
            credential = await parser.parse_header(header)
            assert (credential.org, credential.token) == (f"org{index}", token)
            assert await parser.parse_header(header) is credential
            assert await parser.parse_header(header + " " * 1000) == credential
            assert len(parser._credentials) == index % 3 + 1

    asyncio.run(parse_headers())
