"""`cleave run-batch`: a file of requests in OpenAI's batch format, answered into another."""
