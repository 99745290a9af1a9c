import pytest

from vera import InputError
from vera.trust.invite_link import InviteLink, parse_invite_link
from vera.wire import keys

LINK = InviteLink("http://127.0.0.1:8787", keys.Signer().key, keys.Signer().key, keys.Signer())
TEXT = LINK.text()


@pytest.mark.parametrize(
    "text",
    [TEXT, f"<{TEXT}>", f"{TEXT}.", f"{TEXT[:70]}\n  {TEXT[70:]}"],
    ids=["plain", "angle brackets", "full stop", "wrapped"],
)
def test_pasted_link_round_trips(text):
    assert parse_invite_link(text).text() == TEXT


def test_url_without_fragment_is_not_link():
    assert parse_invite_link(LINK.url) is None


def test_truncated_link_is_rejected():
    with pytest.raises(InputError, match="truncated"):
        parse_invite_link(TEXT[:-1])
