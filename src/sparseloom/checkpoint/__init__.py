"""The stored format: JSON manifests over Arrow IPC files. docs/format.md describes it."""
