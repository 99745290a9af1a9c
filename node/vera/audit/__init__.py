"""Audits relays using only the bytes that they serve. An audit needs no node directory."""

from vera.audit.auditor import audit_relays
from vera.audit.model import AuditOptions, AuditResult, RelayAudit

__all__ = ["AuditOptions", "AuditResult", "RelayAudit", "audit_relays"]
