"""Test agents with no model."""

from .httpx_mock import load_fixture

__all__ = ["load_fixture"]
