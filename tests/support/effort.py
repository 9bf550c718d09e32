"""`THOROUGH=1` runs the tests at sizes for which CI has no time."""

import os

THOROUGH = bool(os.environ.get("THOROUGH"))
