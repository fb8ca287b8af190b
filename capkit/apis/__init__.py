"""The only place that knows the field names of provider APIs."""
