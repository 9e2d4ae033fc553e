"""OpenAI's Embeddings API, and vLLM's pooling API."""
