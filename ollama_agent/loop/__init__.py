"""The rules of a run. Start with `run.py`."""
