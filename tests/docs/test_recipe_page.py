"""The recipe reference's example trains."""

import pytest
import yaml
from doc_pages import blocks
from local import Local


@pytest.mark.slow
def test_the_example_of_padded_dicts_reports_its_own_metric(tmp_path, monkeypatch):
    keys, code = blocks("reference/recipes")
    (tmp_path / "padded_page.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    keys = yaml.safe_load(keys.replace('"own:', '"padded_page:'))
    local = Local(tmp_path, params={"batch_size": 8, "lr": 0.01}, max_steps=3, **keys)
    metrics = local.train(3)
    assert local.outcomes == ["completed"], local.error
    assert metrics[3]["worst_loss"] < metrics[1]["worst_loss"] and metrics[3]["val_accuracy"] > 0.7
