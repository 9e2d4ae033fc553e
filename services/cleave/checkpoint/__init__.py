"""A model's files: finding them, checking them and reading them. Nothing here imports Paddle."""
