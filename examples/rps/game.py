from typing import Any

import pettingzoo


def one_throw(params: dict[str, Any]) -> pettingzoo.AECEnv:
    # The game creates a screen at every reset, even when nothing is rendered.
    return pettingzoo.make("aec", "classic/rps-v2", max_cycles=1, screen_height=14)
