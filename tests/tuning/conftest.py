import pytest
import torch

from tilewright.ops.gemm import tuned
from tilewright.tuning import search


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test has records of its own."""
    monkeypatch.setenv("TILEWRIGHT_TUNING_DIR", str(tmp_path / "records"))
    monkeypatch.delenv("TILEWRIGHT_TUNE", raising=False)
    torch.manual_seed(0)
    tuned.forget()
    yield tmp_path / "records"
    tuned.forget()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def searches(monkeypatch):
    """Collects each search that starts."""
    jobs, run = [], search.run

    def note(job, **how):
        jobs.append(job)
        return run(job, **how)

    monkeypatch.setattr(search, "run", note)
    return jobs
