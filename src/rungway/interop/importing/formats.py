"""Recognising which tool a file is for, and converting it."""

from collections.abc import Callable
from typing import Any

from rungway.interop.importing import determined, katib, nni, wandb
from rungway.interop.importing.builder import SpecBuilder
from rungway.interop.importing.reader import ConfigReader
from rungway.spec.errors import Fault, SpecError


def convert(
    document: dict[str, Any], read: Callable[[str], dict[str, Any]] = lambda name: {}
) -> SpecBuilder:
    """Convert a file's content. `read` reads another file that it names."""
    source = ConfigReader(document)
    if any(map(nni.is_parameter, document.values())):
        builder = nni.convert(source)
    elif document.keys() & nni.SPACE_KEYS:
        builder = nni.convert_config(source, read)
    elif "apiVersion" in document:
        builder = katib.convert(source)
    elif "searcher" in document:
        builder = determined.convert(source)
    elif "parameters" in document:
        builder = wandb.convert(source)
    else:
        raise SpecError(
            Fault(
                "spec",
                "is not a W&B sweep (with `parameters`), a Katib Experiment (`apiVersion`), a "
                "Determined configuration (`searcher`) or an NNI file (`searchSpace` or `_type`)",
            )
        )
    builder.finish(source)
    return builder
