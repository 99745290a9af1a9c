"""The tool `lease`. A resource that a peer named appears only inside a frame."""

from hashlib import sha256
from typing import Literal, TypedDict

from vera import InputError, LeaseTaken, Node
from vera.framing.frames import build_frame
from vera_tools.mcp.declarations import declare_tool
from vera_tools.mcp.results import ToolResultError, format_error, split_into_parts


class LeaseResult(TypedDict, total=False):
    holder: str
    expires: int
    fencing_token: int
    framed: str
    problem: str


class LeaseTools:
    def __init__(self, node: Node, relay_url: str | None) -> None:
        self._node = node
        self._relay_url = relay_url

    @declare_tool(
        "lease",
        arguments=["action", "resource", "ttl"],
        description="Claim task:NAME or a repo path glob before shared work. ttl: seconds.",
    )
    def manage_lease(
        self,
        action: Literal["acquire", "renew", "release", "list"],
        resource: str | None = None,
        ttl: float | None = None,
    ) -> LeaseResult:
        leases, url = self._node.leases, self._relay_url
        if action == "list":
            return self._list_leases(url)
        if resource is None:
            raise InputError(f"`{action}` requires `resource`")
        try:
            if action == "release":
                lease = leases.release(resource, url=url)
            else:
                change_lease = leases.acquire if action == "acquire" else leases.renew
                lease = change_lease(resource, ttl, url=url)
        except LeaseTaken as error:
            holder, expires = error.lease.holder, error.lease.expires
            result = {"holder": holder, "expires": expires, "problem": format_error(error)}
            raise ToolResultError(result) from None
        return LeaseResult(
            holder=lease.holder, expires=lease.expires, fencing_token=lease.fencing_token
        )

    def _list_leases(self, url: str | None) -> LeaseResult:
        leases = self._node.leases
        listing = leases.list_leases(url)
        if listing.error:
            raise listing.error
        fields = [
            (f"{leases.describe_holder(lease)}, token {lease.fencing_token}", lease.resource)
            for lease in listing.leases
        ]
        frame_id = sha256(str(fields).encode()).hexdigest()[:32]
        frame = build_frame(frame_id, [f"leases: {len(fields)}"], [], fields)
        first_part, *other_parts = split_into_parts(frame)
        if other_parts:
            return {"framed": first_part, "problem": "only the oldest leases fit in a result"}
        return {"framed": first_part}
