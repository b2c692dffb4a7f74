"""Read rows from a data file as users save it: JSON, parquet, CSV or a spreadsheet. No torch."""
