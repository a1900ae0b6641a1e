"""Spells `dot`, bit operations, scans and sorts in simpler operations."""
