"""Plots. They draw what other modules estimated, and estimate nothing."""
