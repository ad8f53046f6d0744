"""What a run leaves for people and dashboards: report.html, metrics.jsonl and, if asked, TensorBoard's events."""
