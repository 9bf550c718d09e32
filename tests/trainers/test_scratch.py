import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rungway.trainers.worker.scratch import scratch_folder


def test_the_next_worker_removes_a_dead_ones_folder_and_no_live_ones(tmp_path):
    (tmp_path / "rungway-worker-half-removed/code").mkdir(parents=True)
    with scratch_folder(str(tmp_path)) as first, scratch_folder(str(tmp_path)) as second:
        assert set(tmp_path.iterdir()) == {Path(first), Path(second)}
    assert not os.listdir(tmp_path)


def test_workers_that_start_together_each_keep_a_folder(tmp_path):
    def work(number):
        with scratch_folder(str(tmp_path)) as folder:
            Path(folder, "own").write_text(str(number))
            return int(Path(folder, "own").read_text())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(500))) == list(range(500))
