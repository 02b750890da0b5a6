"""A user's network on a context of any shape: `fit(..., embedding=module)`."""
