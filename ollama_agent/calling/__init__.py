"""The ways in which a model is offered tools, and in which its reply is read."""
