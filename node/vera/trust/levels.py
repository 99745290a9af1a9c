"""The access levels of a key, in increasing order of privilege."""

from enum import IntEnum


class Level(IntEnum):
    OBSERVER = 0
    POSTER = 1
    MODERATOR = 2
    ADMIN = 3

    def __str__(self) -> str:
        return self.name.lower()


LEVELS_BY_NAME = {str(level): level for level in Level}
