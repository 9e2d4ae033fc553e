"""Text and tokens: the model's tokenizer, from each kind of file."""
