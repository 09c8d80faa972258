"""The web service. It needs the extra `serve`."""
