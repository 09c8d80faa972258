"""What Ollama and chat templates lose, and how we get it back."""
