"""The self-contained HTML reports. These alone need Jinja and Matplotlib."""
