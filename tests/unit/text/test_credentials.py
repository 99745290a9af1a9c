import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vera.text.credentials import MASK, find_credentials, mask_credentials

RANDOM = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0hJ3kL6"
KEY_HEADER = "-----BEGIN RSA " + "PRIVATE KEY-----"


def mask_text(text):
    return mask_credentials(text, find_credentials(text))


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("git clone https://ghp_{}@github.com/a/b", RANDOM),
        ("AKIA{} x", "ABCDEFGH12345678"),
        ("sk-ant-{}", RANDOM),
        ("xoxb-{}", RANDOM),
        (r"$'a\nglpat-{}'", RANDOM),
        ("eyJ{}", f"{RANDOM}.{RANDOM}.{RANDOM}"),
        ("psql postgres://app:{}@db/shop", "hunter2"),
        ("PGPASSWORD={} psql", "hunter2"),
        ('{{"password": "{}"}}', "swordfish"),
        ("AWS_SECRET_ACCESS_KEY={}; ls", f"{RANDOM}/x+Y"),
        ("api_key: {}\n", "0123456789abcdef0123456789abcdef"),
        ("curl -H 'Authorization: Bearer {}'", RANDOM),
        ("login\0--token\0{}", RANDOM),
        (KEY_HEADER + "\n{}\n-----END", RANDOM),
    ],
)
def test_credential_is_masked(template, secret):
    assert mask_text(template.format(secret)) == template.format(MASK)


@pytest.mark.parametrize(
    "text",
    [
        "PASSWORD=$(reboot)",
        "PASSWORD=`reboot`",
        "PASSWORD= reboot",
        "PASSWORD=reboot; $PASSWORD",
        "DB_PASSWORD=reboot; ${DB_PASSWORD}",
        "PASSWORD=/etc make",
        "env -u --password reboot",
        "echo --password\nreboot",
        "password = read_password()",
        "kubectl delete secret prod-database-credentials-1",
        '{"secret": "prod-database-1"}',
        "https://other.invalid:x#@example.invalid",
        "npm_config_registry_for_the_private_mirror=x",
        f"{KEY_HEADER}\n/usr/local/sbin/reboot\n-----END",
    ],
)
def test_command_or_target_is_not_masked(text):
    assert mask_text(text) == text


FRAGMENTS = ["password=", "--token ", "ghp_", "://a:", "@", KEY_HEADER, RANDOM, *" \n;|&$`'\"()<>*"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_mask_covers_no_shell_syntax(text):
    for credential in find_credentials(text):
        assert set(text[credential.start : credential.end]).isdisjoint(" \n;|&$`'\"()<>*")


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["eyJ", "password=", "://a:", "-sk-", KEY_HEADER, "\\n", "$a"])
def test_repeated_prefix_is_scanned_within_the_test_timeout(unit):
    """A quadratic scan of 600 KB takes minutes."""
    text = KEY_HEADER + unit * (600_000 // len(unit))
    assert len(mask_text(text)) <= 2 * len(text)
