"""Search and text filters on realistic text, under each query strategy: in memory, index and column scan."""

import threading
from base64 import urlsafe_b64encode
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from zlib import crc32

import pytest

from tests.support.harness import Org, connect_redis

SEARCH = "query($text: String!, $first: Int) { search(text: $text, first: $first) { name } }"
FILTER = """query($name: StringFilter, $at: [AttributeFilter!]) {
  customers(filter: { name: $name, attributes: $at }) { totalCount nodes { name } } }"""

# Maps each name to search texts that match only that name.
NAMES = {
    "株式会社ミドリ電機": ["ミドリ", "ﾐﾄﾞﾘ", "電機", "会社 電", "株式会社ミドリ電機", "機"],
    "山田 太郎": ["山田太郎", "太郎", "山田\u3000太"],
    "ジョン・スミス": ["ジョンスミス", "スミス"],
    "北京字节ByteDance科技": ["字节", "bytedance", "科技", "字节byte"],
    "บริษัทน้ำตาลไทย": ["น้ำตาล", "ไทย"],
    "삼성전자서비스": ["전자", "서비스", "삼성 전자"],
    "मोहन किराना": ["मोहन", "किरा"],
    "महान कार": ["महान", "कार"],
    "مُحَمَّد": ["محمد"],
    "Pat O'Dell": ["odell", "o dell", "dell", "O’Dell", "o´dell", "o`dell", "pat oʼdel"],
    "P&G Supplies": ["pg", "p&g", "P.G. supplies", "pg supp"],
    "B.V.Q. Col·legi/Nord": ["bvq", "collegi", "collegin"],
    "ATT Wireless": ["AT&T", "at.t. wire"],
    "Sam OBrien": ["O'Brien"],
    "Smith–D’Arcy": ["smith-d'arcy", "darcy", "smithdarcy", "arcy"],
    "Al\u200bder\u00a0Too\u00adls": ["alder tools", "\ufeffAlder"],
    "ＷＩＤＥ ７": ["wide 7"],
    "“Quoted” Ltd": ['"quoted"'],
    "x" * 60 + "語" * 60 + "末端": ["x" * 50, "語" * 50, "末端"],
}
PHONES = {
    "+1 (415) 555-0134": ["555-0134", "4155550134", "0134", "134", "+14155550134", "415 555 01 34", "４１５５５５"],
    "(212) 867.5309": ["+1 212 867 5309", "1-212-867-5309", "8675309"],
    "+44 (0)20 7946 0958": ["020 7946 0958", "02079460958", "+442079460958", "0044 20 7946 0958"],
    "+33142685300 x12": ["01 42 68 53 00", "53 00", "14268", "+33 1 42 68"],
    "030 901820": ["+49 30 901820", "90 18 20", "٩٠١٨٢٠"],
}
NEAR_MISSES = ["ドミ", "हन", "मोहान", "ell", "555-0135", "212 555 0134", "+1 925 555 0134", "63OYW0", "'", "\u200b"]


def load_samples(org):
    lines = [{"id": f"customer:{n}", "name": name, "attributes": {"as": name}} for n, name in enumerate(NAMES)]
    lines += [{"id": f"contact:{n}", "name": "ABCDE"[n] * 3, "phone": phone} for n, phone in enumerate(PHONES)]
    lines += [
        {"id": "customer:m", "name": "Müller", "phone": "777 1212", "attributes": {"as": "Müller"}},
        {"id": "initiative:1", "name": "Deal", "repId": "rep:admin", "externalId": "Z063OYW0"},
        {"id": "contact:e", "name": "Mail", "email": "Kim@Example.com", "externalId": "CRM-1001"},
    ]
    org.import_records(lines)


def suspend_index_builds(org, redis_client):
    """Mark every index as still building, with the builder lease held by another worker."""
    redis_client.set(org.build_key("builder"), "another worker")
    catalog = redis_client.hgetall(org.build_key("catalog"))
    building = {name: entry.replace("complete", "building") for name, entry in catalog.items()}
    redis_client.hset(org.build_key("catalog"), mapping=building)


@pytest.fixture(scope="module", params=["short", "indexed", "columns"])
def admin(request, serve, redis_url):
    org = Org(serve(cache_mb=256))
    load_samples(org)
    if request.param == "short":
        return org.admin
    if request.param == "columns":
        with connect_redis(redis_url, decode_responses=True) as client:
            suspend_index_builds(org, client)
    admin = org.admin.with_server(serve(short_list=0))
    assert ("customer.words" in admin.explain(SEARCH, text="pat")["indexes"]) == (request.param == "indexed")
    return admin


def search_names(client, text, first=None):
    return [record["name"] for record in client(SEARCH, text=text, first=first)["search"]]


def test_search_finds_names_by_any_spelling_variant(admin):
    for name, texts in NAMES.items():
        assert {text: search_names(admin, text) for text in texts} == {text: [name] for text in texts}


def test_search_finds_phones_by_any_suffix_or_grouping(admin):
    for letter, texts in zip("ABCDE", PHONES.values()):
        assert {text: search_names(admin, text) for text in texts} == {text: [letter * 3] for text in texts}
    assert search_names(admin, "muller 7771212") == ["Müller"]


def test_external_ids_are_searched(admin):
    assert search_names(admin, "z063oyw0") == ["Deal"]
    assert [search_names(admin, text) for text in ("CRM-1001", "crm1001", "1001 kim")] == [["Mail"]] * 3


def test_near_misses_are_not_found(admin):
    assert {text: search_names(admin, text) for text in NEAR_MISSES} == {text: [] for text in NEAR_MISSES}
    assert search_names(admin, "pat", first=0) == []


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ({"contains": "O’Dell"}, ["Pat O'Dell"]),
        ({"contains": "o´d"}, ["Pat O'Dell"]),
        ({"startsWith": "smith-d`a"}, ["Smith–D’Arcy"]),
        ({"startsWith": "Alder Tools"}, ["Al\u200bder\u00a0Too\u00adls"]),
        ({"startsWith": '"quoted"'}, ["“Quoted” Ltd"]),
        ({"startsWith": "wide 7"}, ["ＷＩＤＥ ７"]),
        ({"contains": "ﾐﾄﾞﾘ"}, ["株式会社ミドリ電機"]),
        ({"eq": "Pat O’Dell"}, []),
        ({"eqIgnoreCase": "MÜLLER"}, ["Müller"]),
        ({"eqIgnoreCase": "smith–d’arcy"}, ["Smith–D’Arcy"]),
        ({"eqIgnoreCase": "muller"}, []),
        ({"eqIgnoreCase": "mül"}, []),
    ],
)
def test_text_filters(admin, condition, expected):
    for variables in {"name": condition}, {"at": [{"path": "as", **condition}]}:
        connection = admin(FILTER, **variables)["customers"]
        assert connection == {"totalCount": len(expected), "nodes": [{"name": name} for name in expected]}


def test_eq_ignore_case_matches_email(admin):
    query = '{ contacts(filter: { email: { eqIgnoreCase: "kim@example.COM" } }) { nodes { name } } }'
    assert admin(query)["contacts"]["nodes"] == [{"name": "Mail"}]


def test_phone_has_one_index_entry_per_group_and_one_for_suffixes(org, redis_url):
    org.admin.create("Contact", name="Pat", phone="+1 (415) 555-0134")
    with connect_redis(redis_url) as client:
        assert client.zcard(org.build_key("in:org:1:contact:#words")) == 1 + 4 + 1


def test_long_text_without_spaces_has_bounded_index_entries(org, redis_url):
    name = "".join(chr(0x4E00 + n) for n in range(20_000)) + " finale"
    org.admin.create("Customer", name=name)
    with connect_redis(redis_url) as client:
        entries = client.zrange(org.build_key("in:org:1:customer:#words"), 0, -1)
    assert len(entries) <= 510
    assert max(len(entry) for entry in entries) < 200
    assert search_names(org.admin, name[400:404]) == search_names(org.admin, "fin") == [name]


def test_cursor_predating_apostrophe_folding_keeps_its_position(serve):
    """Before folding, the curly apostrophe sorted after every letter, so Ozzy had already been returned."""
    admin = Org(serve(short_list=0)).admin
    for name in "Ozzy", "O’Dell", "Pat":
        admin.create("Customer", name=name)
    position = "so’dell\t0000000000002 customer:2".encode()
    cursor = urlsafe_b64encode(crc32(position, crc32(b"customer name0")).to_bytes(4) + position).decode()
    query = "query($at: String) { customers(orderBy: NAME_ASC, after: $at) { nodes { name } } }"
    assert admin(query, at=cursor)["customers"]["nodes"] == [{"name": "Pat"}]


TOP_MATCHES = ["Muller", "Müller und Söhne", "Anna Müller", "Zoe", "Mullers 0", "Mullers 1"]


@pytest.fixture(scope="module")
def large_org(serve):
    """An org in which the prefix `muller` matches too many contacts for the word index to be used."""
    org = Org(serve(cache_mb=256))
    names = [f"Mullers {n}" for n in range(3100)] + ["Anna Müller", "Müller und Söhne", "Muller"]
    lines = [{"id": f"contact:{n}", "name": name} for n, name in enumerate(names)]
    org.import_records([*lines, {"id": "customer:z", "name": "Zoe", "externalId": "muller"}])
    return org


def test_common_word_is_ranked_like_a_rare_word(large_org):
    assert search_names(large_org.admin, "muller", 6) == TOP_MATCHES
    plan = large_org.admin.explain(SEARCH, text="muller", first=6)
    assert ("contact.words" in plan["indexes"], plan["recordsExamined"]) == (False, 6)
    # An additional rare word narrows the candidates to a few records.
    assert search_names(large_org.admin, "mull 309") == ["Mullers 309", *(f"Mullers {n}" for n in range(3090, 3100))]
    assert "contact.words" in large_org.admin.explain(SEARCH, text="mull 309")["indexes"]


def test_common_word_search_returns_only_visible_records(serve):
    org = Org(serve(cache_mb=256))
    ann = org.add_rep("ann")
    lines = [{"id": f"initiative:{n}", "name": "Roof r ro roo", "repId": ann.id} for n in range(800)]
    org.import_records([*lines, {"id": "initiative:secret", "name": "R", "repId": "rep:admin"}])
    assert "initiative.words" not in ann.explain(SEARCH, text="r")["indexes"]
    assert (search_names(org.admin, "r", 1), search_names(ann, "r", 1)) == (["R"], ["Roof r ro roo"])


def test_search_reads_one_snapshot_under_concurrent_writes(large_org):
    """Each write atomically moves the top-ranked name from one contact to another."""
    swap = """mutation($from: ID!, $to: ID!) { applyBatch(operations: [
      { updateContact: { id: $from, input: { name: "Mullers again" } } }
      { updateContact: { id: $to, input: { name: "M" } } }
    ]) { __typename } }"""
    stop_event = threading.Event()

    def swap_names():
        for step in count():
            large_org.admin(swap, **{"from": f"contact:{100 + step % 50}", "to": f"contact:{100 + (step + 1) % 50}"})
            if stop_event.is_set():
                return step

    large_org.admin.update("contact:100", name="M")
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(swap_names)
        try:
            results = [search_names(large_org.admin, "m", 2) for _ in range(40)]
        finally:
            stop_event.set()
    assert writer.result() > 0
    assert results == [["M", "Muller"]] * 40
