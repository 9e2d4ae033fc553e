"""The preprocessor: turns a request into jobs, checked against the model."""
