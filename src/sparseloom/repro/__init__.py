"""Seeds, and what else a result depends on."""
