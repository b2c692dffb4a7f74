"""The replay's lean passes and hub names, again under this environment's transformers and hub client."""

import pytest

pytest.register_assert_rewrite("replay")

from replay.test_hub import *  # noqa: E402, F403
from replay.test_lean import *  # noqa: E402, F403
