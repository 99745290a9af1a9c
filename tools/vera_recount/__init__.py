"""An independent verifier of attestations and trails, implemented from the specification.

It shares no code with `vera`, so a defect in either verifier causes their results to differ.
"""

from vera_recount.errors import OptionError
from vera_recount.verify import recount

__all__ = ["OptionError", "recount"]
