"""Summarizes a proposed action for the people and models who vote on it."""
