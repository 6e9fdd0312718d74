"""The common interface, the step from views to byte ranges, and the choice of back end."""
