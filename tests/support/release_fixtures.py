"""Access to the data that release 0.1.0 wrote, in `tests/formats/0.1.0`."""

import json
import shutil

from support.paths import TEST_DIRECTORY

FIXTURE_DIRECTORY = TEST_DIRECTORY / "formats" / "0.1.0"


def copy_fixture(name, parent_directory):
    """Return the path of a writable copy of the fixture `name`, and its metadata."""
    directory = shutil.copytree(FIXTURE_DIRECTORY / name, parent_directory / name)
    metadata = json.loads((directory / "facts.json").read_text())
    return directory, metadata


def restore_database(postgres):
    """Return the URL of a new database with the content of the fixture's PostgreSQL relay."""
    url = postgres.create_database()
    postgres.execute_sql(url, (FIXTURE_DIRECTORY / "postgres" / "dump.sql").read_text())
    return url
