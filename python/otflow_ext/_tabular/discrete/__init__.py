"""The discrete part of a row: its categories, its point masses and its blanks."""
