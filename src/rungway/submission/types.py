"""The type of a spec argument, in a module that the client can import without pydantic."""

import os
from collections.abc import Mapping
from typing import Any

SpecSource = Mapping[str, Any] | str | os.PathLike[str]
