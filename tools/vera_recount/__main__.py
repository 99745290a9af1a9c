import sys

from vera_recount.cli import main

sys.exit(main())
