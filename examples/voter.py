"""Holds the infrastructure seat: approves a deployment only of a version that CI has passed.

    vera voter --rule deploy -- python3 examples/voter.py passed-versions.txt

The file lists one version on each line. The guarded tool is `deploy`, with the argument `version`.
"""

import json
import sys
from pathlib import Path
from typing import Any

YES, NO, UNDECIDED = 0, 1, 2


def decide_proposal(proposal: dict[str, Any], versions_path: Path) -> int:
    # A yes on an amendment or a standing capability would outlast this check.
    if proposal["kind"] != "call" or proposal["action"]["tool"] != "deploy":
        return UNDECIDED
    version = proposal["action"]["arguments"].get("version")
    if version in versions_path.read_text(encoding="utf-8-sig").split():
        return YES
    # The reason is public and the call is private, so it does not quote the arguments.
    print("CI has not passed this version")
    return NO


if __name__ == "__main__":
    try:
        exit_code = decide_proposal(json.load(sys.stdin), Path(sys.argv[1]))
    except Exception as error:  # Python would exit with 1, which is a no.
        print(f"cannot decide: {error!r}", file=sys.stderr)
        exit_code = UNDECIDED
    sys.exit(exit_code)
