"""Locations in the checkout."""

from pathlib import Path

TEST_DIRECTORY = Path(__file__).resolve().parents[1]
REPOSITORY_DIRECTORY = TEST_DIRECTORY.parent
