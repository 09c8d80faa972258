"""The web service and the proxy. They need the extra `serve`."""
