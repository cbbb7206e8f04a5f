import os
from pathlib import Path

import pytest

# Networks in tests are tiny, and the test processes share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Compiled updates are kept between test runs.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/compiled")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EBPO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def reference_data():
    if not os.environ.get("EBPO_REFERENCE_DATA"):
        pytest.skip("EBPO_REFERENCE_DATA is not set")
    return Path(os.environ["EBPO_REFERENCE_DATA"])


@pytest.fixture(autouse=True)
def seed_torch():
    """Make tests that sample from torch's global generator independent of their order."""
    import torch  # after OMP_NUM_THREADS is set

    torch.manual_seed(0)
