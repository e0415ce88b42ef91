"""The OpenAI-compatible endpoint through which a user's own agent plays its episodes."""
