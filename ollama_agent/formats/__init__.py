"""Read other people's formats: Ollama's other APIs, cassettes, curl commands and log lines."""
