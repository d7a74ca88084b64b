"""Configs and plans, and the checks of each call."""
