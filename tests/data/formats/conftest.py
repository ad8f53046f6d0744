import pytest


@pytest.fixture
def save(tmp_path):
    """A function that writes text or bytes to a file, and returns its path."""

    def saved(content, name="a"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return saved
