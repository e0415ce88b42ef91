"""A vision-language model's processor and encoder, and what a pass takes from them."""
