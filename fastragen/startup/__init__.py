"""What happens before the first step: checks, the memory estimate, the settings that follow from it, and loading."""
