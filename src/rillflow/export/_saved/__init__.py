"""Programs that run without their model's source, and their files. See docs/formats.md."""
