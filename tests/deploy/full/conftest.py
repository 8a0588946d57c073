import shutil

import pytest


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """Gigabytes, so they do not stay as pytest's other folders do."""
    folder = tmp_path_factory.mktemp("scratch")
    yield folder
    shutil.rmtree(folder)
