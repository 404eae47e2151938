import pytest

from learnlite import launch


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[True, False], ids=["shared-memory", "gloo"])
def launched(request):
    """`launched(job, ranks)` runs `job(spread)` on each rank of a process group, as a launcher does."""
    shared = request.param

    def run(job, ranks=2):
        return launch(lambda: job(lambda learn, **more: learn.to_distributed(shared_memory=shared, **more)), ranks)

    return run


@pytest.fixture(params=["nprocs-shared-memory", "nprocs-gloo", "launched-shared-memory", "launched-gloo"])
def everywhere(request):
    """The same, and also with ranks that `spread(learn)` starts itself. It returns a list of results."""
    shared = request.param.endswith("memory")

    def run(job, ranks=2):
        def spread(learn, **more):
            return learn.to_distributed(nprocs=ranks, shared_memory=shared, **more)

        return [job(spread)] if request.param.startswith("nprocs") else launch(lambda: job(spread), ranks)

    return run
