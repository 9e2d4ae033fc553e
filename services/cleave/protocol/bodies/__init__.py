"""What the request bodies of several APIs share."""
