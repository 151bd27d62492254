"""Content negotiation with `Accept` and `Accept-Encoding`, as in RFC 9110, section 12.5."""

import re
import sys
from collections.abc import Callable
from typing import NamedTuple

JSON_MEDIA_TYPE = b"application/json"
GRAPHQL_MEDIA_TYPE = b"application/graphql-response+json"
HTML_MEDIA_TYPE = b"text/html"

# A smaller body is compressed only if the client refuses the identity coding.
MIN_GZIP_BYTES = 1000
NEVER_GZIP = sys.maxsize

MAX_CACHED_HEADERS = 256
MAX_CACHED_HEADER_BYTES = 512

# An unterminated string ends with the header, which keeps the search linear.
_QUOTED_STRING = re.compile(rb'"((?:[^"\\]|\\.)*+)"?')
# More lenient than the RFC, because Java's HTTP client sends `q=.2`.
_QUALITY_VALUE = re.compile(rb"0(\.\d*)?|1(\.0*)?|\.\d+")
_CHARSET_PARAMETER = b";charset=utf-8"


class MediaPreference(NamedTuple):
    """What an `Accept` header selects."""

    # The media type of a GraphQL response, or None if the client refuses both.
    media_type: bytes | None
    prefers_html: bool


class _Rank(NamedTuple):
    quality: float
    # Whether the header names the media type, instead of matching it with a wildcard.
    is_explicit: bool


_UNMATCHED = _Rank(0, False)


class _HeaderCache[T](dict[bytes, T]):
    """Memoizes `parse`, so that a repeated header costs one dict lookup. Its size is bounded."""

    def __init__(self, parse: Callable[[bytes], T]) -> None:
        self._parse = parse

    def __missing__(self, header: bytes) -> T:
        result = self._parse(header)
        if len(header) <= MAX_CACHED_HEADER_BYTES:
            if len(self) >= MAX_CACHED_HEADERS:
                self.clear()
            self[header] = result
        return result


def combine_headers(raw_headers: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Return the headers by name. Repeated `Accept` and `Accept-Encoding` lines form one list."""
    headers = dict(raw_headers)
    if len(headers) < len(raw_headers):
        for list_name in headers.keys() & (b"accept", b"accept-encoding"):
            values = [value for name, value in raw_headers if name == list_name]
            headers[list_name] = b",".join(values)
    return headers


def _parse_qualities(header: bytes) -> dict[bytes, float]:
    """Map each element, with its other parameters, to its `q`. Skip one with an invalid `q`."""
    # No supported parameter value contains a separator, so those in strings can be replaced.
    unquoted = _QUOTED_STRING.sub(lambda match: re.sub(rb"[,;]", b"_", match[1]), header.lower())
    qualities: dict[bytes, float] = {}
    for element in unquoted.split(b","):
        quality = b"1"
        parts = []
        for part in map(bytes.strip, element.split(b";")):
            if part.startswith(b"q="):
                quality = part[2:]
            elif part:
                parts.append(part)
        if _QUALITY_VALUE.fullmatch(quality):
            qualities.setdefault(b";".join(parts), float(quality))
    return qualities


def _rank_media_type(qualities: dict[bytes, float], media_type: bytes) -> _Rank | None:
    """Return the rank from the most specific range that matches, or None if none does."""
    for media_range in media_type, media_type.partition(b"/")[0] + b"/*", b"*/*":
        quality = qualities.get(media_range + _CHARSET_PARAMETER, qualities.get(media_range))
        if quality is not None:
            return _Rank(quality, media_range == media_type)
    return None


def _select_media_type(accept: bytes) -> MediaPreference:
    qualities = _parse_qualities(accept)
    json_rank = _rank_media_type(qualities, JSON_MEDIA_TYPE)
    graphql_rank = _rank_media_type(qualities, GRAPHQL_MEDIA_TYPE) or _UNMATCHED
    html_rank = _rank_media_type(qualities, HTML_MEDIA_TYPE) or _UNMATCHED
    media_type: bytes | None = JSON_MEDIA_TYPE
    if _is_preferred(graphql_rank, json_rank or _UNMATCHED):
        media_type = GRAPHQL_MEDIA_TYPE
    elif json_rank and not json_rank.quality:
        media_type = None
    prefers_html = _is_preferred(html_rank, max(graphql_rank, json_rank or _UNMATCHED))
    return MediaPreference(media_type, prefers_html)


def _is_preferred(rank: _Rank, default_rank: _Rank) -> bool:
    """Return whether `rank` overrides the default. At equal quality, it must be explicit."""
    if rank.quality == default_rank.quality:
        return rank.quality > 0 and rank.is_explicit
    return rank.quality > default_rank.quality


def _select_gzip_threshold(accept_encoding: bytes) -> int:
    qualities = _parse_qualities(accept_encoding)
    wildcard_quality = qualities.get(b"*")
    gzip_quality = qualities.get(b"gzip", qualities.get(b"x-gzip", wildcard_quality))
    identity_quality = qualities.get(b"identity", wildcard_quality)
    if not gzip_quality or gzip_quality < (identity_quality or 0):
        return NEVER_GZIP
    if identity_quality == 0:
        return 1
    return MIN_GZIP_BYTES


def _is_json_content_type(content_type: bytes) -> bool:
    return content_type.partition(b";")[0].strip().lower() == JSON_MEDIA_TYPE


# Indexed by the value of `Content-Type`.
IS_JSON_CONTENT_TYPE = _HeaderCache(_is_json_content_type)
# Indexed by the value of `Accept`.
MEDIA_PREFERENCES = _HeaderCache(_select_media_type)
# Indexed by the value of `Accept-Encoding`: the size in bytes from which a body is gzipped.
GZIP_THRESHOLDS = _HeaderCache(_select_gzip_threshold)
