"""The models fit on one thread, and leave the caller's own setting as it was."""

import pytest
from simulation import Simulation
from specs import spec
from threadpoolctl import ThreadpoolController

from rungway.search.samplers import forest, gaussian_process


@pytest.mark.parametrize(
    ("sampler", "module", "function"),
    [("gp", gaussian_process, "fit_kernel"), ("forest", forest, "_lower_confidence_bounds")],
)
def test_a_model_is_fitted_on_one_thread(monkeypatch, sampler, module, function):
    blas = ThreadpoolController().select(prefix="libscipy_openblas")  # NumPy's has this name too.
    fit, seen = getattr(module, function), set()

    def threads():
        return {library["num_threads"] for library in blas.info()}

    def watched(*arguments):
        seen.update(threads())
        return fit(*arguments)

    monkeypatch.setattr(module, function, watched)
    with blas.limit(limits=2):
        Simulation(spec(sampler=sampler, max_steps=1, limits={"trials": 20}))
        assert (seen, threads()) == ({1}, {2})
