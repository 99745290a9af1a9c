"""The record of every call that a gate or a hook sees. See `spec/activity.md`."""
