"""The ways in which a model is offered tools, and in which its reply is read."""

from typing import Literal

CallingName = Literal["auto", "native", "json"]
"""The values of an agent's `calling`. They are here so that `--help` need not load the modes."""

WORDING = 2
"""The edition of the words that we write to a model. Raise it with a release that changes them."""
