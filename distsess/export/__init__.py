"""The candidate in forms that other tools load."""
