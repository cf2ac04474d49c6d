from contextlib import ExitStack

import pytest

from tests.support.receiver import Receiver


@pytest.fixture
def receiver(settings):
    """`receiver(*script)` starts a loopback mock, which alerts are allowed to reach."""
    settings.WEBHOOK_ALLOW = "127.0.0.1"
    with ExitStack() as stack:
        yield lambda *script, **options: stack.enter_context(Receiver(*script, **options))
