import pytest

from tests.support.runtime import QWEN, make_settings, write_weights


@pytest.fixture
def pretrained(tmp_path):
    """Makes settings whose model folder has weights."""

    def make(config=QWEN, **changes):
        settings = make_settings(tmp_path, config, **changes)
        write_weights(settings.model_dir)
        return settings

    return make
