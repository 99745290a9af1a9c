"""Invite links. The keys and the secret are in the URL fragment, which HTTP clients do not send."""

from dataclasses import dataclass, field

from vera.errors import InputError
from vera.wire import keys

_FRAGMENT_PREFIX = "invite="


@dataclass(frozen=True)
class InviteLink:
    url: str
    relay: str  # The relay's key.
    root: str  # The key of the trust root from which the invite's authority derives.
    secret: keys.Signer = field(repr=False)

    def text(self) -> str:
        """Format the link, including its secret."""
        seed = keys.encode_base64url(self.secret.seed)
        return f"{self.url}/#{_FRAGMENT_PREFIX}{self.relay}.{self.root}.{seed}"


def parse_invite_link(text: str) -> InviteLink | None:
    """Parse an invite link. Returns None if `text` has no fragment, as in a plain relay URL."""
    unquoted_text = text.strip().strip("\"'<>")
    url, separator, fragment = unquoted_text.partition("#")
    if not separator:
        return None
    # Email and chat programs wrap long lines, and punctuation may follow a pasted link.
    fragment = "".join(fragment.split()).rstrip(".,")
    fields = fragment.removeprefix(_FRAGMENT_PREFIX).split(".")
    if len(fields) != 3 or not all(map(keys.is_key, fields)):
        raise InputError("the invite link is truncated or altered", "copy all of it, in quotes")
    relay_key, root_key, seed = fields
    secret = keys.Signer(keys.decode_base64url(seed))
    return InviteLink(url.rstrip("/"), relay_key, root_key, secret)
