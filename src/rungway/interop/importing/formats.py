"""Telling which tool a file is for."""

from typing import Any

from rungway.interop.importing import determined, katib, nni, wandb
from rungway.interop.importing.builder import SpecBuilder
from rungway.interop.importing.reader import ConfigReader
from rungway.spec.errors import Fault, SpecError


def convert(document: dict[str, Any]) -> SpecBuilder:
    source = ConfigReader(document)
    if any(map(nni.is_parameter, document.values())):
        draft = nni.convert(source)
    elif "apiVersion" in document:
        draft = katib.convert(source)
    elif "searcher" in document:
        draft = determined.convert(source)
    elif "parameters" in document:
        draft = wandb.convert(source)
    else:
        raise SpecError(
            Fault(
                "spec",
                "is not a W&B sweep (with `parameters`), a Katib Experiment (`apiVersion`), a "
                "Determined configuration (`searcher`) or an NNI search space (`_type`)",
            )
        )
    draft.finish(source)
    return draft
