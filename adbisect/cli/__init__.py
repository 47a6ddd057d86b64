"""The click commands and their rich views."""
