"""Selects the posters to query a log for, in time that does not grow with unused grants."""

from vera.log.index import Index
from vera.log.store import Store
from vera.trust.access_policy import AccessPolicy


def select_active_posters(store: Store, policy: AccessPolicy) -> frozenset[str]:
    """Return a subset of `policy.posters` that includes each one with an envelope in `store`."""

    def select_keys(index: Index) -> frozenset[str]:
        # Reading and testing a sender costs about twice as much as passing a poster to a query.
        if len(policy.trust.effective_grants) <= 2 * index.estimate_sender_count():
            return policy.posters
        return frozenset(item.key for item in index.list_senders() if policy.can_post(item.key))

    return store.query_index(select_keys)
