"""The built-in recipes, and the models that they train."""
