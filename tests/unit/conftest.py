import pytest


@pytest.fixture(autouse=True, scope="module")
def away_from_the_users_runs(tmp_path_factory):
    """Loading a config reads the checkpoint in its dump folder, so stay out of the checkout."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("empty"))
        yield
