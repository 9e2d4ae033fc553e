"""Chat formats: how each family of models marks its reasoning and writes tool calls."""
