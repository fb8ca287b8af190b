import gc
from pathlib import Path

import nbformat
import papermill
import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    """The providers' SDKs leave a large heap, which every full garbage collection would walk again."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    """Real recordings, which their licences keep outside the repository."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real recordings are not beside this checkout")
    return folder


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    """Keep default run folders and a developer's own capkit.toml out of the tests."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def run_notebook():
    """Execute a shipped notebook in `cwd`, save it as out.ipynb there, and return it."""

    def run(name, cwd, **parameters):
        out = Path(cwd) / "out.ipynb"
        parameters = {key: str(value) if isinstance(value, Path) else value for key, value in parameters.items()}
        source = ROOT / "notebooks" / f"{Path(name).stem}.ipynb"
        papermill.execute_notebook(
            source, out, parameters, cwd=cwd, progress_bar=False, request_save_on_cell_execute=False
        )
        return nbformat.read(out, as_version=4)

    return run
