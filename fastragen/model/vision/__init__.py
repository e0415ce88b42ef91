"""Images for a vision-language model: its processor, its encoder, and what a pass takes from them."""
