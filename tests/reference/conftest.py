import shutil
from pathlib import Path

import pytest

WRITTEN = Path(__file__).with_name("written_models.py")


@pytest.fixture
def written(project):
    """A project that has written_models.py as its `written.py`."""
    shutil.copy(WRITTEN, project.path / "written.py")
    return project
