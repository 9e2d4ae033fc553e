"""A load generator for any OpenAI endpoint. Internal: `cleave bench` is its interface."""
