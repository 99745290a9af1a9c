"""Installs vera's hook and MCP server in the settings of coding agents' clients.

`service` protects a client, removes a protection and lists them. `inspection` finds a protection's
problems, `policy_file` creates the policy, and `clients.registry` detects installed clients.
"""
