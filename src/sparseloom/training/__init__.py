"""From settings and data to a saved model: `run` plans a job, and `loop` takes its steps."""
