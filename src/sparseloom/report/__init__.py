"""What a run shows: its progress, report.html, metrics.jsonl and TensorBoard's events."""
