"""`python -m depcheck`."""

import sys

from depcheck._cli import main

sys.exit(main())
