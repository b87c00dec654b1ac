"""Types that several packages share."""

from typing import Any

StateDict = dict[str, Any]
"""What a `state_dict` method returns. Its values may be anything that a user's code has put there."""
