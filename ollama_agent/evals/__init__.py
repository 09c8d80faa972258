"""Measure how often an agent is right."""
