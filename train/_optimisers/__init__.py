"""The loss, and the methods that lower it."""
