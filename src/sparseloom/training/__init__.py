"""From settings and data to a saved model: `setup` plans a run, and `trainer` takes its steps."""
