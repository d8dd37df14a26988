"""Reading tables from files and frames, a batch of rows at a time."""
