"""--add-columns, --drop-columns and --refit-buckets: a daily run's columns, changed in place as a day begins."""
