from typing import Any

import pettingzoo


def one_throw(params: dict[str, Any]) -> pettingzoo.AECEnv:
    # It makes a screen at every reset, drawn on or not.
    return pettingzoo.make("aec", "classic/rps-v2", max_cycles=1, screen_height=14)
