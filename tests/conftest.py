import pickle

import pytest
from hypothesis import settings

import allocsim

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150
)
settings.load_profile("seeded")


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text or a pickled object to a file whose name says nothing of its format."""

    def write(content, name="trace"):
        if isinstance(content, str):
            content = content.encode()
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
        return path

    return write


@pytest.fixture
def load(save):
    return lambda content: allocsim.load(save(content))


@pytest.fixture
def refusal(load):
    """The message with which some content is refused."""

    def message(content):
        with pytest.raises(allocsim.InputError) as caught:
            load(content)
        return str(caught.value)

    return message
