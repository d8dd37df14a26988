"""The accuracy benchmark. docs/accuracy.md describes its method."""
