"""Tells a person that a decision waits, through a webhook, a command or apprise."""

lazy from vera_tools.notifications.notifier import Notifier

__all__ = ["Notifier"]
