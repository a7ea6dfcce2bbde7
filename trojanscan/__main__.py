"""`python -m trojanscan`."""

import sys

from trojanscan.cli import main

sys.exit(main())
