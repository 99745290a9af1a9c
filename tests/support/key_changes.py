"""Operations that the tests of rotation and recovery share."""

import io

from vera import Level


def grant_level(admin, key, level=Level.POSTER, *, push=True):
    return admin.members.apply_change(admin.members.plan_grant(key, level, sync=push), push=push)


def revoke_key(admin, key):
    return admin.members.apply_change(admin.members.plan_revoke(key))


def get_levels(observer, *keys):
    """Sync `observer`, and return the name of the level that it gives each key."""
    assert observer.sync().error is None
    policy = observer.trust.get_policy()
    return [
        str(policy.get_level(key))
        if policy.is_member(key)
        else "revoked"
        if key in policy.trust.revoked
        else None
        for key in keys
    ]


def copy_log(source, destination):
    file = io.BytesIO()
    source.export_to(file)
    destination.import_from(io.BytesIO(file.getvalue()))
