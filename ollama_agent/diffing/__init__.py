"""Align, compare and describe fixtures and payloads."""
