import pytest
from mlp_models import write_mlp_model
from support import write_exact_model


@pytest.fixture(scope="session")
def models_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def exact(models_folder):
    return write_exact_model(models_folder / "exact")


@pytest.fixture(scope="session")
def fp8(models_folder):
    return write_mlp_model(models_folder / "fp8", 256, 512)


@pytest.fixture(scope="session")
def slow(models_folder):
    """Much work for each byte of input."""
    return write_exact_model(models_folder / "slow", 8, 8192, 48)
