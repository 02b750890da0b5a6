"""Integrates out and imputes the blanks of a row, by importance sampling."""
