"""The packed model's file, in each of its versions."""
