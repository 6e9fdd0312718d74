import pytest

from kvscrub import KVScrubError
from kvscrub.commands.client.address import parse_address


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "http://localhost:8000"),
        ("localhost", "http://localhost"),
        (" HTTP://localhost:8000/ \n", "http://localhost:8000"),
        ("[::1]:8000/v1/", "http://[::1]:8000"),
        ("https://my_host/metrics?name=x#top", "https://my_host"),
        ("host/v1/kvscrub/status", "http://host"),
        ("host/kvscrub/health", "http://host"),
        ("host/llama/v1/chat/completions", "http://host/llama"),
        ("host/api/v1/pods/llama/proxy/v1", "http://host/api/v1/pods/llama/proxy"),
        ("host/my model/a%40b/", "http://host/my%20model/a%40b"),
        ("metrics/v1", "http://metrics"),
        ("user:p@ss@host:1", "http://host:1"),
    ],
)
def test_a_url_as_people_type_it(typed, url):
    assert parse_address(typed).url == url


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "8000",
        ":8000",
        "http:/host",
        "file:///tmp/s3cret",
        "file:/tmp/s3cret",
        "ftp://user:s3cret@host",
        "host:99999",
        "my host",
        "ho\x1bst",
        "[::1",
        "user:s3cret",
        "user:s3cret/@host",
        "user:12/s3cret@host",
        "user:12#s3cret@host",
        "user:[s3cret]@host",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(typed):
    with pytest.raises(KVScrubError, match="URL") as refusal:
        parse_address(typed)
    assert "s3cret" not in str(refusal.value)
