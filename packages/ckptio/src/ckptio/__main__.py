"""`python -m ckptio`."""

import sys

from ckptio._cli import main

sys.exit(main())
