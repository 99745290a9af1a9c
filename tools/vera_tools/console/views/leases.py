"""The views for the current leases."""

from vera import Level, Node
from vera_tools.console.responses import Form, Page, Response, redirect_to


def list_leases(node: Node, form: Form) -> Response:
    relays = node.relays.list_relays()
    listings = {relay.url: node.leases.list_leases(relay.url) for relay in relays if relay.native}
    values = {
        # A relay and its mirror have the same leases.
        "urls_by_lease": {
            lease: url for url, listing in listings.items() for lease in listing.leases
        },
        "errors": [listing.error for listing in listings.values() if listing.error],
        "own_key": node.key,
        "is_admin": node.trust.get_policy().get_level(node.key) is Level.ADMIN,
    }
    return Page("leases", values, auto_refresh=True)


def release_lease(node: Node, form: Form) -> Response:
    # With the token, a page that is out of date cannot end a later holder's lease.
    node.leases.release(
        form.get_required("resource"),
        fencing_token=form.get_integer("fencing_token"),
        force=form.get_optional("force") is not None,
        url=form.get_optional("url"),
    )
    return redirect_to("leases", notice="released")
