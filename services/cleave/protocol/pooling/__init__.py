"""OpenAI's Embeddings API, vLLM's pooling, score and classify APIs, and Cohere's rerank API."""
