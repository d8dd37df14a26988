"""Six robust analyses, after papers I to VI of M. Osama, *Robust machine learning methods* (2022).

They need NumPy and SciPy alone. `bidsight.analyze` reads the files and calls them.
"""
