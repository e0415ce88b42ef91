"""The collapse study of docs/study.md. `make study` runs it."""
