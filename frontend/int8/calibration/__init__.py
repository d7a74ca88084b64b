"""From samples to a recipe, and the error that it gives."""
