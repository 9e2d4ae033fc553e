"""What the replies of several APIs share, whole and streamed."""
