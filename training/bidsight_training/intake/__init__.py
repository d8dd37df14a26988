"""The steps of `load_log`: checking rows, choosing features, and keeping both on disk."""
